//! Encrypts the keys in a copy's journal, since a mask or a filter may be there to keep them out of the lake.

use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};

use crate::transform::MaskKey;

fn key(secret: &MaskKey) -> Option<RandomizedNonceKey> {
    RandomizedNonceKey::new(&AES_256_GCM, &secret.for_journals()).ok()
}

/// The encrypted text, its tag, and then its nonce.
pub(super) fn encrypt(secret: &MaskKey, mut text: Vec<u8>) -> Option<Vec<u8>> {
    let nonce = key(secret)?.seal_in_place_append_tag(Aad::empty(), &mut text).ok()?;
    text.extend_from_slice(nonce.as_ref());
    Some(text)
}

/// None if it is damaged, or was encrypted with another secret.
pub(super) fn decrypt(secret: &MaskKey, stored: &[u8]) -> Option<Vec<u8>> {
    let (sealed, nonce) = stored.split_last_chunk::<NONCE_LEN>()?;
    let mut sealed = sealed.to_vec();
    let text = key(secret)?.open_in_place(Nonce::from(nonce), Aad::empty(), &mut sealed);
    text.ok().map(|text| text.to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_secret_opens_an_unaltered_journal() {
        let (secret, other) = (MaskKey::new(b"one"), MaskKey::new(b"another"));
        let mut stored = encrypt(&secret, b"ada@example.com".to_vec()).unwrap();
        assert_eq!(decrypt(&secret, &stored).unwrap(), b"ada@example.com");
        assert!(!stored.starts_with(b"ada"));
        assert_eq!(decrypt(&other, &stored), None);
        assert_eq!(decrypt(&secret, &stored[..5]), None);
        stored[0] ^= 1;
        assert_eq!(decrypt(&secret, &stored), None);
    }
}
