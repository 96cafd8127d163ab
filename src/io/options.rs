//! Settings for reading and writing files.

/// How a file is protected, and what an exported graph calls its inputs and outputs.
#[derive(Clone, Default)]
#[must_use]
pub struct Options {
    pub(super) key: Option<Vec<u8>>,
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

    /// Encrypts what is written with AES-GCM, and decrypts what is read. The key has 16, 24 or 32 bytes, and is used as it
    /// is. With a key, a file that is not encrypted is refused. It needs the feature `encryption`.
    pub fn key(self, key: impl AsRef<[u8]>) -> Self {
        Self { key: Some(key.as_ref().to_vec()), ..self }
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
        f.debug_struct("Options").field("has_key", &self.key.is_some()).finish_non_exhaustive()
    }
}
