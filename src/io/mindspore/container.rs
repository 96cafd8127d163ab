//! The encrypted container: blocks of AES-GCM or AES-CBC, one after another.

use crate::error::{Result, ensure, error};
use crate::io::cipher::gcm::{Key, Message};
use crate::io::cipher::{self, rejected, with_aes};
use crate::io::extent::{Extent, Sink};
use crate::io::files::{CBC_BLOCK, GCM_BLOCK};
use crate::io::protobuf::MAX_ENTRIES;
use cbc::cipher::block_padding::{NoPadding, Pkcs7};
use cbc::cipher::{BlockDecryptMut, BlockEncryptMut, KeyIvInit};
use std::sync::Arc;

/// So much of an AES-CBC block is decrypted at a time.
const CHUNK_LEN: usize = 16 << 10;

/// MindSpore stores 16 bytes and uses these.
fn nonce(iv: &[u8; 16]) -> [u8; 12] {
    std::array::from_fn(|at| iv[at])
}

/// The fields before a block's IV: the length of the rest of the block, and that of the IV.
fn lengths(text_len: u32) -> [[u8; 4]; 2] {
    [text_len.wrapping_add(24), 16].map(u32::to_le_bytes)
}

/// Each buffer becomes a block. MindSpore writes larger ones, and reads any up to 64 MiB.
pub(super) fn encrypt(key: &[u8], is_cbc: bool, produce: impl FnOnce(Sink) -> Result<()>, sink: Sink) -> Result<()> {
    let gcm_key = Key::new(key)?;
    cipher::in_buffers(produce, |buffer| {
        let iv: [u8; 16] = cipher::random()?;
        let mut write = |start: &[u8], text: &[u8]| {
            let len = text.len() as u32;
            [start, lengths(len).as_flattened(), &iv, &len.to_le_bytes(), text].into_iter().try_for_each(&mut *sink)
        };
        if is_cbc {
            let text = with_aes!(key, Aes => {
                cbc::Encryptor::<Aes>::new(key.into(), &iv.into()).encrypt_padded_vec_mut::<Pkcs7>(buffer)
            });
            return write(&CBC_BLOCK, &text);
        }
        let mut message = Message::new(gcm_key.clone(), nonce(&iv), &[]);
        message.encrypt(buffer)?;
        write(&[&GCM_BLOCK[..], &message.tag()].concat(), buffer)
    })
}

pub(in crate::io) fn decrypt(mut file: Extent, key: &[u8]) -> Result<Extent> {
    fn take<const LEN: usize>(file: &mut Extent) -> Result<[u8; LEN]> {
        file.take_array()?.ok_or_else(cut_short)
    }
    let (gcm_key, cbc_key) = (Key::new(key)?, Arc::<[u8]>::from(key));
    let (kind, mut blocks) = (take::<4>(&mut file.clone())?, Vec::new());
    while file.len() > 0 {
        ensure!(blocks.len() < MAX_ENTRIES, Format, "it has more encrypted blocks than the limit of 2^20");
        // All blocks are of one kind, or one without a tag could be slipped in.
        if take(&mut file)? != kind {
            return Err(rejected());
        }
        let tag = (kind == GCM_BLOCK).then(|| take(&mut file)).transpose()?;
        let (declared, iv, len) = (take::<8>(&mut file)?, take(&mut file)?, u32::from_le_bytes(take(&mut file)?));
        ensure!(declared == lengths(len).as_flattened(), Format, "it is damaged: a block's lengths do not agree");
        let text = file.take(len.into()).ok_or_else(cut_short)?;
        blocks.push(match tag {
            Some(tag) => Message::new(gcm_key.clone(), nonce(&iv), &[]).decrypt(text, tag)?,
            None => decrypt_cbc(cbc_key.clone(), iv, text)?,
        });
    }
    Ok(Extent::concat(blocks))
}

fn decrypt_cbc(key: Arc<[u8]>, first_iv: [u8; 16], text: Extent) -> Result<Extent> {
    let len = text.len();
    if len == 0 || !len.is_multiple_of(16) {
        return Err(rejected());
    }
    let padded = text.clone().decrypted(CHUNK_LEN, move |index, chunk| {
        // The 16 bytes before a chunk are its IV.
        let mut iv = first_iv;
        if index > 0 {
            text.read_at(index * CHUNK_LEN as u64 - 16, &mut iv)?;
        }
        let outcome = with_aes!(key, Aes => {
            cbc::Decryptor::<Aes>::new(key[..].into(), &iv.into()).decrypt_padded_mut::<NoPadding>(chunk)
        });
        outcome.map(drop).map_err(|_| rejected())
    });
    let end = padded.slice(len - 16, 16).to_vec()?;
    let padding = end[15];
    let is_valid = (1..=16).contains(&padding) && end.iter().rev().take(padding.into()).all(|&byte| byte == padding);
    is_valid.then(|| padded.slice(0, len - u64::from(padding))).ok_or_else(rejected)
}

fn cut_short() -> crate::Error {
    error!(Format, "it is cut short in the middle of an encrypted block")
}
