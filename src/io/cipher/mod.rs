//! Encryption, and the container of the files that we encrypt: a signature, a version, a nonce, the ciphertext and its tag.

pub(super) mod gcm;

use super::extent::{BUFFER_LEN, Extent, Sink};
use super::files::SEALED;
use crate::error::{Error, Result, ensure, error};
use gcm::{Key, Message};

const VERSION: u8 = 1;

/// Evaluates `$body` with `$aes` as the cipher that the key's length selects.
macro_rules! with_aes {
    ($key:expr, $aes:ident => $body:expr) => {
        match $key.len() {
            16 => with_aes!(@as Aes128, $aes, $body),
            24 => with_aes!(@as Aes192, $aes, $body),
            32 => with_aes!(@as Aes256, $aes, $body),
            other => return Err(error!(Value, "a key has 16, 24 or 32 bytes, not {other}")),
        }
    };
    (@as $cipher:ident, $aes:ident, $body:expr) => {{
        type $aes = aes::$cipher;
        $body
    }};
}

pub(super) use with_aes;

pub(super) fn random<const LEN: usize>() -> Result<[u8; LEN]> {
    let mut bytes = [0; LEN];
    getrandom::fill(&mut bytes).map(|()| bytes).map_err(|cause| error!(Io, "the system gives no random bytes: {cause}"))
}

pub(super) fn rejected() -> Error {
    error!(Format, "the key is wrong, or the file is damaged")
}

/// Gives `consume` what `produce` hands on, in buffers that are full but for the last.
pub(super) fn in_buffers(
    produce: impl FnOnce(Sink) -> Result<()>,
    mut consume: impl FnMut(&mut [u8]) -> Result<()>,
) -> Result<()> {
    let mut buffer = Vec::with_capacity(BUFFER_LEN);
    produce(&mut |mut bytes| {
        while !bytes.is_empty() {
            if buffer.len() == BUFFER_LEN {
                consume(&mut buffer)?;
                buffer.clear();
            }
            let (front, rest) = bytes.split_at(bytes.len().min(BUFFER_LEN - buffer.len()));
            buffer.extend_from_slice(front);
            bytes = rest;
        }
        Ok(())
    })?;
    consume(&mut buffer)
}

pub(super) fn seal(key: &[u8], produce: impl FnOnce(Sink) -> Result<()>, sink: Sink) -> Result<()> {
    let (header, nonce) = ([SEALED, &[VERSION]].concat(), random()?);
    let mut message = Message::new(Key::new(key)?, nonce, &header);
    sink(&[&header[..], &nonce].concat())?;
    in_buffers(produce, |buffer| message.encrypt(buffer).and_then(|()| sink(buffer)))?;
    sink(&message.tag())
}

pub(super) fn unseal(mut file: Extent, key: &[u8]) -> Result<Extent> {
    let header: [u8; SEALED.len() + 1] = file.take_array()?.ok_or_else(rejected)?;
    let version = header[SEALED.len()];
    ensure!(version == VERSION, Format, "it is encrypted in format version {version}; update sporecast to read it");
    let nonce = file.take_array()?.ok_or_else(rejected)?;
    let text = file.take(file.len().saturating_sub(16)).ok_or_else(rejected)?;
    Message::new(Key::new(key)?, nonce, &header).decrypt(text, file.take_array()?.ok_or_else(rejected)?)
}
