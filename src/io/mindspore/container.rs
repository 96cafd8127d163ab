//! The encrypted container: blocks of AES-GCM or AES-CBC, one after another.

use crate::error::{Result, error};
use crate::io::cipher::{self, rejected, with_aes};
use crate::io::files::BLOCKS;
use cbc::cipher::block_padding::Pkcs7;
use cbc::cipher::{BlockDecryptMut, BlockEncryptMut, KeyIvInit};

/// The most plain bytes in a block.
const PIECE: usize = 64 << 20;

/// MindSpore stores 16 bytes and uses these.
fn nonce(iv: &[u8; 16]) -> [u8; 12] {
    std::array::from_fn(|at| iv[at])
}

pub(super) fn encrypt(plain: &[u8], key: &[u8], is_cbc: bool) -> Result<Vec<u8>> {
    let mut blocks = Vec::new();
    for piece in plain.chunks(PIECE) {
        let (iv, mut text) = (cipher::random()?, piece.to_vec());
        blocks.extend(BLOCKS[usize::from(is_cbc)]);
        if is_cbc {
            text = with_aes!(key, Aes => cbc::Encryptor::<Aes>::new(key.into(), (&iv).into()).encrypt_padded_vec_mut::<Pkcs7>(piece));
        } else {
            blocks.extend(cipher::encrypt(key, &nonce(&iv), &[], &mut text)?);
        }
        let [rest, iv_len, len] = [24 + text.len(), iv.len(), text.len()].map(|len| (len as u32).to_le_bytes());
        [&rest[..], &iv_len, &iv, &len, &text].into_iter().for_each(|part| blocks.extend(part));
    }
    Ok(blocks)
}

pub(in crate::io) fn decrypt(mut bytes: &[u8], key: &[u8]) -> Result<Vec<u8>> {
    fn take<'a, const LEN: usize>(bytes: &mut &'a [u8]) -> Result<&'a [u8; LEN]> {
        bytes.split_off(..LEN).and_then(<[u8]>::first_chunk).ok_or_else(cut_short)
    }
    let (mut plain, kind) = (Vec::new(), bytes.first_chunk().copied());
    while !bytes.is_empty() {
        // All blocks are of one kind, or one without a tag could be slipped in.
        let magic = Some(*take(&mut bytes)?).filter(|own| Some(*own) == kind).ok_or_else(rejected)?;
        let tag = (magic == BLOCKS[0]).then(|| take::<16>(&mut bytes)).transpose()?;
        let (_lengths, iv, len) =
            (take::<8>(&mut bytes)?, take::<16>(&mut bytes)?, u32::from_le_bytes(*take(&mut bytes)?));
        let (text, start) = (bytes.split_off(..len as usize).ok_or_else(cut_short)?, plain.len());
        plain.extend(text);
        let Some(tag) = tag else {
            let kept = with_aes!(key, Aes => cbc::Decryptor::<Aes>::new(key.into(), iv.into()).decrypt_padded_mut::<Pkcs7>(&mut plain[start..]).map(<[u8]>::len));
            plain.truncate(start + kept.map_err(|_| rejected())?);
            continue;
        };
        cipher::decrypt(key, &nonce(iv), &[], &mut plain[start..], tag)?;
    }
    Ok(plain)
}

fn cut_short() -> crate::Error {
    error!(Format, "it is cut short in the middle of an encrypted block")
}
