//! Which names stand for the same column, and what that column is called.

/// The same for names that differ only in letter case, in the spaces around them, or in what parts their words.
pub(crate) fn fold(name: &str) -> String {
    // The lower case of a Turkish İ has a combining dot, which must not part a word.
    let lower = name.to_lowercase().replace('\u{307}', "");
    let words =
        lower.split(|it: char| !it.is_alphanumeric() && it != '_').filter(|word| !word.is_empty());
    Vec::from_iter(words).join("_")
}

/// The name itself, if every Delta reader takes it.
pub(crate) fn stored_name(name: &str) -> String {
    if name.chars().all(|it| it.is_alphanumeric() || it == '_') { name.into() } else { fold(name) }
}

/// Whether a column or a nested field can be named after it.
pub(crate) fn is_usable(name: &str) -> bool {
    name.len() <= 255 && name.contains(char::is_alphanumeric)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_a_name_fold_together() {
        assert_eq!([" Order ID ", "order-id", "ORDER_ID", "Order (id)"].map(fold), ["order_id"; 4]);
        assert_eq!(
            ["userId", "_id", "Größe (cm)", "a.b"].map(stored_name),
            ["userId", "_id", "größe_cm", "a_b"]
        );
        assert_eq!([fold("İsim"), fold(&fold("İsim"))], ["isim"; 2]);
        assert!(!is_usable("%") && !is_usable(""));
    }
}
