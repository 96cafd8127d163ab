//! AES-GCM, and the container of the files that we encrypt: a signature, a version, a nonce, the ciphertext and its tag.

use super::files::SEALED;
use crate::error::{Error, Result, ensure, error};
use aes_gcm::AesGcm;
use aes_gcm::aead::consts::U12;
use aes_gcm::aead::rand_core::RngCore;
use aes_gcm::aead::{AeadInPlace, KeyInit, OsRng};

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
        type $aes = aes_gcm::aes::$cipher;
        $body
    }};
}

#[cfg(feature = "mindspore")]
pub(super) use with_aes;

pub(super) fn random<const LEN: usize>() -> Result<[u8; LEN]> {
    let mut bytes = [0; LEN];
    OsRng
        .try_fill_bytes(&mut bytes)
        .map(|()| bytes)
        .map_err(|cause| error!(Io, "the system gives no random bytes: {cause}"))
}

pub(super) fn rejected() -> Error {
    error!(Format, "the key is wrong, or the file is damaged")
}

/// Gives the tag, which also covers `header`.
pub(super) fn encrypt(key: &[u8], nonce: &[u8; 12], header: &[u8], text: &mut [u8]) -> Result<[u8; 16]> {
    let tag = with_aes!(key, Aes => AesGcm::<Aes, U12>::new(key.into()).encrypt_in_place_detached(nonce.into(), header, text));
    tag.map(Into::into).map_err(|_| error!(Memory, "an encrypted file holds at most 64 GiB"))
}

pub(super) fn decrypt(key: &[u8], nonce: &[u8; 12], header: &[u8], text: &mut [u8], tag: &[u8; 16]) -> Result<()> {
    let outcome = with_aes!(key, Aes => AesGcm::<Aes, U12>::new(key.into()).decrypt_in_place_detached(nonce.into(), header, text, tag.into()));
    outcome.map_err(|_| rejected())
}

pub(super) fn seal(mut text: Vec<u8>, key: &[u8]) -> Result<Vec<u8>> {
    let (header, nonce) = ([SEALED, &[VERSION]].concat(), random()?);
    let tag = encrypt(key, &nonce, &header, &mut text)?;
    Ok([&header[..], &nonce, &text, &tag].concat())
}

pub(super) fn unseal(bytes: &[u8], key: &[u8]) -> Result<Vec<u8>> {
    let (header, rest) = bytes.split_at_checked(SEALED.len() + 1).ok_or_else(rejected)?;
    let version = header[SEALED.len()];
    ensure!(version == VERSION, Format, "it is encrypted in format version {version}; update sporecast to read it");
    let (nonce, rest) = rest.split_first_chunk().ok_or_else(rejected)?;
    let (text, tag) = rest.split_last_chunk().ok_or_else(rejected)?;
    let mut text = text.to_vec();
    decrypt(key, nonce, header, &mut text, tag).map(|()| text)
}
