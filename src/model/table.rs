//! A table of a database, and what of it is fit for a cache.

/// With any of these in it, a name is taken for that of a secret.
const SECRET_PARTS: [&str; 13] = [
    "password",
    "passwd",
    "passphrase",
    "passcode",
    "token",
    "credential",
    "apikey",
    "privatekey",
    "accesskey",
    "cardnumber",
    "creditcard",
    "encrypted",
    "socialsecurity",
];
/// These count only as whole words, or two in a row.
const SECRET_WORDS: [&str; 26] = [
    "secret",
    "pass",
    "pwd",
    "pw",
    "salt",
    "hash",
    "digest",
    "otp",
    "totp",
    "mfa",
    "pin",
    "ssn",
    "cvv",
    "cvc",
    "iban",
    "jwt",
    "session",
    "sessionid",
    "authkey",
    "signingkey",
    "encryptionkey",
    "resetcode",
    "recoverycode",
    "backupcode",
    "verificationcode",
    "securityanswer",
];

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
    let (joined, pairs) = (words.concat(), words.windows(2).map(<[_]>::concat));
    let is_secret = |word: String| {
        [Some(&*word), word.strip_suffix('s')].iter().flatten().any(|it| SECRET_WORDS.contains(it))
    };
    SECRET_PARTS.iter().any(|part| joined.contains(part))
        || joined.replace("secretar", "").contains("secret")
        || words.iter().cloned().chain(pairs).any(is_secret)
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
        ] {
            assert!(looks_secret(name), "{name}");
        }
        for name in [
            "passenger",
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
