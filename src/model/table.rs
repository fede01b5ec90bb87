//! A table of a database, and what of it is fit for a cache.

/// With any of these in it, a name is taken for that of a secret.
const SECRET_PARTS: &str = "password passwd passphrase passcode credential apikey privatekey accesskey cardnumber \
    creditcard encrypted socialsecurity passport securitystamp connectionstring authenticationstring oauth";
/// These count only as whole words.
const SECRET_WORDS: &str = "pwd pw psk dsn salt otp totp mfa ssn cvv cvc iban jwt sessionid";
/// These count at the end of a name, or before a last word of `OF_A_SECRET`.
const SECRET_ENDS: &str = "pass pin hash digest token session taxid ccnumber securityanswer";
const OF_A_SECRET: &str = "id key code value data string";
/// A key or a code is a secret if it is for one of these.
const PURPOSES: &str = "auth authorization signing encryption activation confirmation verification reset recovery backup \
    license licence stripe webhook ssh master client consumer security invite invitation";

#[derive(Clone, Debug, Default)]
pub struct Table {
    pub name: String,
    /// As a query has to spell it.
    pub sql: String,
    /// An estimate, or 0.
    pub rows: u64,
    /// Each with its spelling.
    pub columns: Vec<(String, String)>,
    /// The columns of its primary key, or else of another unique one.
    pub key: Vec<String>,
}

impl Table {
    /// With more rows than this, loading a table whole takes thought.
    pub const LARGE: u64 = 1_000_000;
}

pub fn looks_secret(name: &str) -> bool {
    let (mut words, mut last) = (vec![String::new()], ' ');
    for letter in name.chars() {
        if !letter.is_alphabetic() || letter.is_uppercase() && last.is_lowercase() {
            words.push(String::new());
        }
        words
            .last_mut()
            .into_iter()
            .for_each(|word| word.extend(letter.to_lowercase().filter(|it| it.is_alphabetic())));
        last = letter;
    }
    words.retain(|word| !word.is_empty());
    let is_in = |list: &str, word: &str| {
        list.split(' ').any(|it| it == word || Some(it) == word.strip_suffix('s'))
    };
    let joined = words.concat();
    let has_secret_end = match &words[..] {
        [.., before, last] => {
            is_in(SECRET_ENDS, last)
                || is_in(SECRET_ENDS, &format!("{before}{last}"))
                || is_in(SECRET_ENDS, before) && is_in(OF_A_SECRET, last)
                || is_in(PURPOSES, before) && is_in("key code", last)
        }
        _ => is_in(SECRET_ENDS, &joined) || joined.ends_with("token"),
    };
    has_secret_end
        || SECRET_PARTS.split(' ').any(|part| joined.contains(part))
        || joined.replace("secretar", "").contains("secret")
        || words.iter().any(|word| is_in(SECRET_WORDS, word))
}

#[cfg(test)]
mod tests {
    use super::looks_secret;

    #[test]
    fn secrets_are_told_from_names_that_only_resemble_them() {
        for name in [
            "password_hash",
            "PasswordHash",
            "api_key",
            "APIKey",
            "remember_token",
            "userPwd",
            "SSN",
            "clientsecret",
            "backup_codes",
            "sessions",
            "pin2",
            "user_activation_key",
            "SecurityStamp",
            "cc_number",
            "stripe_key",
            "token_hash",
            "session_id",
            "accesstoken",
        ] {
            assert!(looks_secret(name), "{name}");
        }
        for name in [
            "passenger",
            "pin_color",
            "pass_rate",
            "token_count",
            "country_code",
            "shipping",
            "secretary",
            "hashtag",
            "key",
            "sort_key",
            "compass",
            "opinion",
            "email",
        ] {
            assert!(!looks_secret(name), "{name}");
        }
    }
}
