//! Settings for reading and writing files.

use crate::dtype::DType;
use crate::error::{Result, ensure};
use std::panic::RefUnwindSafe;
use std::sync::Arc;

pub(super) type Transform = Arc<dyn Fn(&[u8]) -> Result<Vec<u8>> + Send + Sync + RefUnwindSafe>;

/// How a file is protected, which type its weights get, and what an exported graph calls its inputs and outputs.
#[derive(Clone, Default)]
#[must_use]
pub struct Options {
    pub(super) key: Option<Vec<u8>>,
    /// The user's functions that encrypt and decrypt.
    pub(super) cipher: Option<[Transform; 2]>,
    pub(super) secret: Option<[u32; 4]>,
    /// The rank whose part of a graph is exported, and the number of ranks.
    pub(super) rank: Option<[usize; 2]>,
    pub(super) contents: Option<bytes::Bytes>,
    dtype: Option<DType>,
    pub(super) is_cbc: bool,
    pub(super) has_crc: bool,
    pub(super) input_names: Option<Vec<String>>,
    pub(super) output_names: Option<Vec<String>>,
}

impl Options {
    /// Plain files.
    pub fn new() -> Self {
        Self::default()
    }

    /// The type that all floats get when [`Weights`](super::Weights) are opened or saved. Other elements keep theirs. A file's
    /// tensors are converted a mebibyte at a time as they are read, so none is ever whole in the file's type. It is an error
    /// if a finite number would become infinite.
    ///
    /// A quantised type goes to the tensors that [`Cell::quantize`](crate::Cell::quantize) would choose, one at a time.
    ///
    /// ```
    /// # use sporecast::prelude::*;
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path().join("model.safetensors");
    /// io::save_checkpoint(&nn::Dense::new(4, 2), &path)?;
    /// let weights = io::Weights::open_with(&path, &io::Options::new().dtype(DType::BF16))?;
    /// assert_eq!(weights.tensors["weight"].dtype(), DType::BF16);
    /// # Ok::<(), sporecast::Error>(())
    /// ```
    #[doc(alias = "torch_dtype")]
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    /// The type that floats get, if one has been named.
    pub(super) fn float_type(&self) -> Result<Option<DType>> {
        ensure!(self.secret.is_none(), Value, "only an exported graph can be obfuscated; encrypt weights with a key");
        if let Some(dtype) = self.dtype {
            ensure!(
                dtype.is_float(),
                DType,
                "the option `dtype` must be f16, bf16, f32, f64 or quantised, not {dtype}"
            );
            dtype
                .is_quantized()
                .then(|| crate::shape::guards::paused(|| crate::ops::check_quantizable(dtype)))
                .transpose()?;
        }
        Ok(self.dtype)
    }

    /// Refuses what does not apply to a graph.
    pub(super) fn check_for_graph(&self) -> Result<()> {
        ensure!(self.dtype.is_none(), Value, "the option `dtype` is only for weights; cast a cell, and export that");
        Ok(())
    }

    /// Encrypts what is written with AES-GCM, and decrypts what is read. The key has 16, 24 or 32 bytes, and is used as it
    /// is. With a key, a file that is not encrypted is refused. It needs the feature `encryption`.
    pub fn key(self, key: impl AsRef<[u8]>) -> Self {
        Self { key: Some(key.as_ref().to_vec()), ..self }
    }

    /// Reads these bytes in the place of the file, whose name then only tells the format. That serves a model that is built into
    /// the program, or one that a web page has fetched. It must be whole, without shards or external data.
    ///
    /// ```
    /// # use sporecast::prelude::*;
    /// let options = io::Options::new().contents(include_bytes!("../../tests/data/mlp.safetensors"));
    /// assert_eq!(io::Weights::open_with("mlp.safetensors", &options)?.tensors["fc1.weight"].shape(), [16, 8]);
    /// # Ok::<(), sporecast::Error>(())
    /// ```
    #[doc(alias = "from_bytes", alias = "from_memory")]
    pub fn contents(self, bytes: impl AsRef<[u8]> + Send + 'static) -> Self {
        Self { contents: Some(bytes::Bytes::from_owner(bytes)), ..self }
    }

    /// Encrypts and decrypts with functions of your own, in the place of a [`key`](Self::key). Each gets the bytes of a whole file, in
    /// memory, and nothing is added to what `encrypt` gives.
    ///
    /// ```
    /// # use sporecast::prelude::*;
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path().join("model.safetensors");
    /// let reverse = |bytes: &[u8]| Ok(bytes.iter().rev().copied().collect()); // a real cipher belongs here
    /// let options = io::Options::new().cipher(reverse, reverse);
    /// io::Weights::of(&nn::Dense::new(4, 2)).save_with(&path, &options)?;
    /// assert!(io::Weights::open(&path).is_err() && io::Weights::open_with(&path, &options).is_ok());
    /// # Ok::<(), sporecast::Error>(())
    /// ```
    #[doc(alias = "enc_mode", alias = "dec_mode")]
    pub fn cipher(
        self,
        encrypt: impl Fn(&[u8]) -> Result<Vec<u8>> + Send + Sync + 'static,
        decrypt: impl Fn(&[u8]) -> Result<Vec<u8>> + Send + Sync + 'static,
    ) -> Self {
        fn shared(function: impl Fn(&[u8]) -> Result<Vec<u8>> + Send + Sync + 'static) -> Transform {
            let function = std::panic::AssertUnwindSafe(function);
            Arc::new(move |bytes| (*function)(bytes))
        }
        Self { cipher: Some([shared(encrypt), shared(decrypt)]), ..self }
    }

    #[cfg(feature = "onnx")]
    pub(super) fn without_cipher(&self) -> Self {
        Self { key: None, cipher: None, ..self.clone() }
    }

    pub(super) fn is_encrypted(&self) -> bool {
        self.key.is_some() || self.cipher.is_some()
    }

    /// Scrambles the weights of an exported graph, and gives it one more input, `secret`, which is `i64 [4]`. Only with these numbers
    /// does it compute what the cell does. That deters copying and is no encryption: the weights' magnitudes stay readable.
    #[doc(alias = "obf_config", alias = "obfuscate_model")]
    pub fn obfuscate(self, secret: [u32; 4]) -> Self {
        Self { secret: Some(secret), ..self }
    }

    pub(crate) fn for_rank(self, rank: [usize; 2]) -> Self {
        Self { rank: Some(rank), ..self }
    }

    /// Encrypts a `.ckpt` with AES-CBC instead, for a reader that wants it. Unlike AES-GCM, that is no proof against
    /// tampering. Reading needs no such setting.
    pub fn cbc(self, is_cbc: bool) -> Self {
        Self { is_cbc, ..self }
    }

    /// Ends a `.ckpt` that is not encrypted with the CRC that MindSpore's `crc_check` looks for. One that a file has is always
    /// checked, as is the checksum that this library puts into every `.ckpt`.
    pub fn crc(self, has_crc: bool) -> Self {
        Self { has_crc, ..self }
    }

    /// A name for each tensor of an exported graph's input, in the place of `input`, `input.0` and so on.
    pub fn input_names(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { input_names: Some(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// The same for its output.
    pub fn output_names(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { output_names: Some(names.into_iter().map(Into::into).collect()), ..self }
    }
}

/// It does not show the key.
impl std::fmt::Debug for Options {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Options")
            .field("has_key", &self.key.is_some())
            .field("dtype", &self.dtype)
            .finish_non_exhaustive()
    }
}
