//! Routes for users.

use super::call::{Call, done, saved_but};
use super::{Problem, Reply, json::joined, limits};
use crate::input::{Object, lenient};
use base64::prelude::{BASE64_STANDARD, Engine};
use lockstep_actors::{check_hash, is_hash_of, operator::Operator};
use lockstep_protocol::Name;
use lockstep_protocol::log::{Account, HashAlgorithm, Holder, MetadataCommand, PasswordHash};
use lockstep_protocol::machine::{Metadata, User};
use serde_json::{Value, json};

/// The text shown for a password hash everywhere but in definitions. Sending it back leaves the password as it is.
const HIDDEN: &str = "(hidden)";

const PASSWORD_BYTES_MAX: usize = 4096;

/// The tags that give rights. A user may have other tags too.
const TAGS: [&str; 5] = ["administrator", "monitoring", "policymaker", "management", "impersonator"];

const ALGORITHMS: [(&str, HashAlgorithm); 4] = [
    ("rabbit_password_hashing_sha256", HashAlgorithm::Sha256),
    ("rabbit_password_hashing_sha512", HashAlgorithm::Sha512),
    ("rabbit_password_hashing_md5", HashAlgorithm::Md5),
    ("lockstep_password_hashing_argon2", HashAlgorithm::Argon2),
];

const TAGS_MAX: usize = 32;

/// The tags of a user or a virtual host, given as a list or as one string with commas.
pub(super) struct Tags(pub Vec<String>);

lenient!(Tags, format!("up to {TAGS_MAX} strings of up to 255 bytes"), |value| {
    let tags: Vec<_> = match &value {
        Value::String(text) => text.split(',').collect(),
        list => list.as_array()?.iter().map(Value::as_str).collect::<Option<_>>()?,
    };
    let tags: Vec<_> = tags.into_iter().map(str::trim).filter(|tag| !tag.is_empty()).map(String::from).collect();
    (tags.len() <= TAGS_MAX && tags.iter().all(|tag| tag.len() <= 255)).then_some(Self(tags))
});

#[derive(serde::Deserialize)]
struct UserKeys {
    password: Option<String>,
    password_hash: Option<String>,
    tags: Option<Tags>,
}

/// The account that a request or a definitions file asks for.
pub(super) struct Wanted {
    password: Password,
    pub tags: Option<Vec<String>>,
}

struct Names(Vec<String>);

lenient!(Names, "a list of names", |value| serde_json::from_value(value).ok().map(Self));

enum Password {
    Unchanged,
    Plain(String),
    Hashed(Option<PasswordHash>),
}

pub(super) async fn whoami(call: Call) -> Reply {
    let authenticated = &call.caller.authenticated;
    call.one(json!({ "name": authenticated.user.to_text(), "tags": call.caller.tags, "is_internal_user": call.caller.internal_name().is_some() }))
}

pub(super) async fn list(call: Call) -> Reply {
    call.list(call.metadata.users.iter().map(|(name, user)| describe(&call.metadata, name, user)))
}

pub(super) async fn without_permissions(call: Call) -> Reply {
    let users = call.metadata.users.iter().filter(|(_, user)| user.grants.is_empty());
    call.list(users.map(|(name, user)| describe(&call.metadata, name, user)))
}

pub(super) async fn get(call: Call) -> Reply {
    call.one(describe(&call.metadata, &call.name("user"), call.user()?))
}

pub(super) async fn put(call: Call, body: Object) -> Reply {
    let (name, existing) = (call.name("user"), call.user().ok());
    let wanted = parse(&body)?;
    let doubts = wanted.doubtful_tags(&name);
    let account = wanted.account(&call.api.operator, existing).await;
    call.register(&[MetadataCommand::User { name, account: Some(account) }]).await?;
    saved_but(existing.is_some(), doubts)
}

pub(super) async fn delete(call: Call) -> Reply {
    call.user()?;
    call.register(&[MetadataCommand::User { name: call.name("user"), account: None }]).await.and(done())
}

pub(super) async fn delete_many(call: Call, body: Object) -> Reply {
    let delete = |name: &String| MetadataCommand::User { name: Name::from_text(name), account: None };
    let commands = Vec::from_iter(body.require::<Names>("users")?.0.iter().map(delete));
    call.register(&commands).await.and(done())
}

pub(super) fn parse(fields: &Object) -> Reply<Wanted> {
    let keys: UserKeys = fields.read()?;
    let password = match (keys.password.as_deref().filter(|it| !it.is_empty()), keys.password_hash.as_deref()) {
        (Some(password), _) if password.len() > PASSWORD_BYTES_MAX => {
            return Err(Problem::invalid(format!("'password' is longer than {PASSWORD_BYTES_MAX} bytes")));
        }
        (Some(_), Some(hash)) if !["", HIDDEN].contains(&hash) => {
            return Err(Problem::invalid("give 'password' or 'password_hash', and not both"));
        }
        (Some(password), _) => Password::Plain(password.into()),
        (None, Some("")) => Password::Hashed(None),
        (None, None) if keys.password.is_some() => Password::Hashed(None),
        (None, None | Some(HIDDEN)) => Password::Unchanged,
        (None, Some(hash)) => Password::Hashed(Some(parse_hash(hash, fields.get("hashing_algorithm")?)?)),
    };
    Ok(Wanted { password, tags: keys.tags.map(|tags| tags.0) })
}

fn parse_hash(encoded: &str, algorithm: Option<String>) -> Reply<PasswordHash> {
    let bytes =
        BASE64_STANDARD.decode(encoded.trim()).map_err(|_| Problem::invalid("'password_hash' is not base64"))?;
    let algorithm = match algorithm.filter(|name| !name.is_empty()).map(|name| name.to_lowercase()) {
        // Exports from before RabbitMQ named it have MD5.
        None if bytes.len() == 20 => HashAlgorithm::Md5,
        None => HashAlgorithm::Sha256,
        Some(name) => {
            let found = ALGORITHMS.iter().find(|(known, _)| *known == name || known.rsplit('_').next() == Some(&name));
            found.ok_or_else(|| Problem::invalid("'hashing_algorithm' is none of SHA-256, SHA-512, MD5 and Argon2"))?.1
        }
    };
    let hash = PasswordHash { algorithm, bytes };
    check_hash(&hash).map(|()| hash).map_err(|cause| Problem::invalid(format!("'password_hash': {cause}")))
}

impl Wanted {
    /// Whether the account has this password. Checking can take as long as a slow hash does.
    pub fn has_password(&self, password: &str) -> bool {
        match &self.password {
            Password::Plain(text) => text == password,
            Password::Hashed(Some(hash)) => is_hash_of(hash, password.as_bytes()),
            _ => false,
        }
    }

    /// Returns a hash that equals the old one only if the password stays. A new password's real hash takes long.
    pub fn foreseen_hash(&self, old: Option<&PasswordHash>) -> Option<PasswordHash> {
        match &self.password {
            Password::Hashed(hash) => hash.clone(),
            Password::Plain(text) if !old.is_some_and(|old| is_hash_of(old, text.as_bytes())) => {
                Some(PasswordHash { algorithm: old.map_or(HashAlgorithm::Argon2, |old| old.algorithm), bytes: vec![0] })
            }
            _ => old.cloned(),
        }
    }

    /// Returns a warning for each tag that looks like a misspelling of one that gives rights.
    pub fn doubtful_tags(&self, user: &Name) -> Vec<String> {
        let others = self.tags.iter().flatten().filter(|tag| !TAGS.contains(&tag.as_str()));
        let doubt = |tag: &String| {
            let nearest = crate::text::closest(&tag.to_lowercase(), TAGS.into_iter())?;
            let tag = Name::from(tag.as_str());
            Some(format!("user '{user}': the tag '{tag}' gives no rights; did you mean '{nearest}'?"))
        };
        others.filter_map(doubt).collect()
    }

    /// Returns the new account. What was not asked for stays as it is in `existing`.
    pub async fn account(self, operator: &Operator, existing: Option<&User>) -> Account {
        let Account { password, tags } = existing.map(|user| user.account.clone()).unwrap_or_default();
        let password = match self.password {
            Password::Unchanged => password,
            Password::Plain(text) => Some(operator.hash_password(text.into()).await),
            Password::Hashed(hash) => hash,
        };
        Account { password, tags: self.tags.unwrap_or(tags) }
    }
}

/// Returns the user as a definitions file has it, with the password hash.
pub(super) fn declared(metadata: &Metadata, name: &Name, user: &User) -> Value {
    let hash = user.account.password.as_ref();
    let algorithm = ALGORITHMS.iter().find(|(_, known)| hash.is_none_or(|hash| hash.algorithm == *known));
    json!({
        "name": name.to_text(),
        "password_hash": hash.map_or(String::new(), |hash| BASE64_STANDARD.encode(&hash.bytes)),
        "hashing_algorithm": algorithm.map(|(name, _)| name),
        "tags": user.account.tags,
        "limits": limits::declared(metadata, Holder::User(name.clone())),
    })
}

fn describe(metadata: &Metadata, name: &Name, user: &User) -> Value {
    let hash = user.account.password.as_ref().map_or("", |_| HIDDEN);
    joined(declared(metadata, name, user), json!({ "password_hash": hash }))
}
