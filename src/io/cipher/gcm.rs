//! AES-GCM (NIST SP 800-38D) from RustCrypto's counter mode and GHASH, because its `aes-gcm` needs a whole message in memory.

use super::{rejected, with_aes};
use crate::error::{Result, ensure, error};
use crate::io::extent::{BUFFER_LEN, Extent};
use aes::cipher::{InnerIvInit, KeyInit, StreamCipherCore};
use ghash::GHash;
use ghash::universal_hash::UniversalHash;
use std::sync::Arc;

const BLOCK_LEN: u64 = 16;
/// The counter has 32 bits, and the text starts at 2.
const MAX_LEN: u64 = ((1 << 32) - 2) * BLOCK_LEN;
/// So much is decrypted and checked at a time.
const CHUNK_LEN: usize = 16 << 10;
const _: () = assert!(BUFFER_LEN.is_multiple_of(CHUNK_LEN));

/// Adds the key stream that starts at a counter block to a text.
type CounterMode = dyn Fn([u8; 16], &mut [u8]) + Send + Sync;

#[derive(Clone)]
pub(in crate::io) struct Key {
    counter_mode: Arc<CounterMode>,
    hash: GHash,
}

impl Key {
    pub fn new(key: &[u8]) -> Result<Self> {
        let counter_mode: Arc<CounterMode> = with_aes!(key, Aes => {
            let aes = Aes::new(key.into());
            Arc::new(move |counter: [u8; 16], text: &mut [u8]| {
                ctr::CtrCore::<_, ctr::flavors::Ctr32BE>::inner_iv_init(&aes, &counter.into())
                    .apply_keystream_partial(text.into())
            })
        });
        let mut hash_key = [0; 16];
        counter_mode([0; 16], &mut hash_key);
        Ok(Self { counter_mode, hash: GHash::new(&hash_key.into()) })
    }
}

/// A message that is encrypted or checked piece by piece.
pub(in crate::io) struct Message {
    counter_mode: Arc<CounterMode>,
    nonce: [u8; 12],
    /// Of the header and the ciphertext so far.
    hash: GHash,
    header_len: u64,
    len: u64,
}

impl Message {
    /// The tag also covers `header`.
    pub fn new(Key { counter_mode, mut hash }: Key, nonce: [u8; 12], header: &[u8]) -> Self {
        hash.update_padded(header);
        Self { counter_mode, nonce, hash, header_len: header.len() as u64, len: 0 }
    }

    /// Encrypts the next piece. All but the last are whole blocks.
    pub fn encrypt(&mut self, text: &mut [u8]) -> Result<()> {
        assert!(self.len.is_multiple_of(BLOCK_LEN));
        ensure!(self.len + text.len() as u64 <= MAX_LEN, Memory, "an encrypted file holds at most 64 GiB");
        self.apply_key_stream(2 + self.len / BLOCK_LEN, text);
        self.absorb(text);
        Ok(())
    }

    pub fn tag(&self) -> [u8; 16] {
        let mut tag: [u8; 16] = self.final_hash().finalize().into();
        self.apply_key_stream(1, &mut tag);
        tag
    }

    /// Checks the tag of a whole ciphertext, and gives its plaintext. A chunk that is read later is checked against the hash
    /// that it had now, so no byte that the tag does not cover is ever decrypted.
    pub fn decrypt(mut self, text: Extent, mut tag: [u8; 16]) -> Result<Extent> {
        if text.len() > MAX_LEN {
            return Err(rejected());
        }
        let mut hashes = vec![self.hash.clone()];
        text.stream(&mut |buffer| {
            for chunk in buffer.chunks(CHUNK_LEN) {
                self.absorb(chunk);
                hashes.push(self.hash.clone());
            }
            Ok(())
        })?;
        self.apply_key_stream(1, &mut tag);
        self.final_hash().verify(&tag.into()).map_err(|_| rejected())?;
        Ok(text.decrypted(CHUNK_LEN, move |index, chunk| {
            let [mut hash, expected] = [0, 1].map(|next| hashes[index as usize + next].clone());
            hash.update_padded(chunk);
            hash.verify(&expected.finalize()).map_err(|_| rejected())?;
            self.apply_key_stream(2 + index * CHUNK_LEN as u64 / BLOCK_LEN, chunk);
            Ok(())
        }))
    }

    fn apply_key_stream(&self, counter: u64, text: &mut [u8]) {
        let mut block = [0; 16];
        block[..12].copy_from_slice(&self.nonce);
        block[12..].copy_from_slice(&(counter as u32).to_be_bytes());
        (self.counter_mode)(block, text);
    }

    fn absorb(&mut self, ciphertext: &[u8]) {
        self.hash.update_padded(ciphertext);
        self.len += ciphertext.len() as u64;
    }

    fn final_hash(&self) -> GHash {
        let mut hash = self.hash.clone();
        hash.update_padded([self.header_len, self.len].map(|len| (8 * len).to_be_bytes()).as_flattened());
        hash
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use aes_gcm::AesGcm;
    use aes_gcm::aead::AeadInPlace;
    use aes_gcm::aead::consts::U12;

    #[test]
    fn pieces_give_what_the_aes_gcm_crate_does_for_the_whole() -> Result<()> {
        let (nonce, header) = ([7; 12], b"a header of 20 bytes");
        for (key_len, len) in
            [(16, 0), (24, 1), (32, 16), (16, CHUNK_LEN), (24, CHUNK_LEN + 1), (32, 3 * CHUNK_LEN - 5)]
        {
            let (key, plain) = (Vec::from_iter(0..key_len), Vec::from_iter((0..len).map(|at| (at % 251) as u8)));
            let (mut expected, mut text) = (plain.clone(), plain.clone());
            let tag = with_aes!(key, Aes => {
                AesGcm::<Aes, U12>::new(key[..].into()).encrypt_in_place_detached(&nonce.into(), header, &mut expected)
            });
            let tag: [u8; 16] = tag.unwrap().into();
            let begin = || Key::new(&key).map(|key| Message::new(key, nonce, header));

            let mut message = begin()?;
            text.chunks_mut(48).try_for_each(|piece| message.encrypt(piece))?;
            assert!(text == expected && message.tag() == tag, "{len} bytes");

            let text = Extent::from(bytes::Bytes::from(text));
            let decrypted = begin()?.decrypt(text.clone(), tag)?;
            assert_eq!(decrypted.to_vec()?, plain);
            assert_eq!(decrypted.slice(len as u64 / 3, len as u64 / 2).to_vec()?, plain[len / 3..][..len / 2]);
            assert!(begin()?.decrypt(text, tag.map(|byte| byte ^ 1)).is_err());
        }
        Ok(())
    }
}
