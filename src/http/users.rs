//! Routes for users.

use super::call::{Call, done, saved_but};
use super::{Problem, Reply, fields::Fields, json::joined, limits};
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

/// The account that a request or a definitions file asks for.
pub(super) struct Wanted {
    password: Password,
    tags: Option<Vec<String>>,
}

enum Password {
    Unchanged,
    Plain(String),
    Hashed(Option<PasswordHash>),
}

pub(super) async fn whoami(call: Call) -> Reply {
    let authenticated = &call.caller.authenticated;
    call.one(json!({ "name": authenticated.user.to_text(), "tags": call.caller.tags, "is_internal_user": authenticated.is_listed }))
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

pub(super) async fn put(call: Call, body: Fields) -> Reply {
    let (name, existing) = (call.name("user"), call.user().ok());
    let wanted = parse(&body)?;
    let doubts = wanted.doubtful_tags(&name);
    let account = wanted.account(&call.api.operator, existing).await;
    call.register(&[MetadataCommand::User { name, account: Some(account) }])
        .await
        .and(saved_but(existing.is_some(), doubts))
}

pub(super) async fn delete(call: Call) -> Reply {
    call.user()?;
    call.register(&[MetadataCommand::User { name: call.name("user"), account: None }]).await.and(done())
}

pub(super) async fn delete_many(call: Call, body: Fields) -> Reply {
    let delete = |name: &Value| Some(MetadataCommand::User { name: Name::from_text(name.as_str()?), account: None });
    let commands = body.get("users").and_then(Value::as_array).and_then(|names| names.iter().map(delete).collect());
    let commands: Vec<_> = commands.ok_or_else(|| Problem::invalid("'users' has to be a list of names"))?;
    call.register(&commands).await.and(done())
}

pub(super) fn parse(fields: &Fields) -> Reply<Wanted> {
    let password = match (fields.text("password")?.filter(|it| !it.is_empty()), fields.text("password_hash")?) {
        (Some(password), _) if password.len() > PASSWORD_BYTES_MAX => {
            return Err(Problem::invalid(format!("'password' is longer than {PASSWORD_BYTES_MAX} bytes")));
        }
        (Some(_), Some(hash)) if !["", HIDDEN].contains(&hash) => {
            return Err(Problem::invalid("give 'password' or 'password_hash', and not both"));
        }
        (Some(password), _) => Password::Plain(password.into()),
        (None, Some("")) => Password::Hashed(None),
        (None, None) if fields.get("password").is_some() => Password::Hashed(None),
        (None, None | Some(HIDDEN)) => Password::Unchanged,
        (None, Some(hash)) => Password::Hashed(Some(parse_hash(hash, fields.text("hashing_algorithm")?)?)),
    };
    Ok(Wanted { password, tags: fields.tags()? })
}

fn parse_hash(encoded: &str, algorithm: Option<&str>) -> Reply<PasswordHash> {
    let bytes =
        BASE64_STANDARD.decode(encoded.trim()).map_err(|_| Problem::invalid("'password_hash' is not base64"))?;
    let algorithm = match algorithm.filter(|name| !name.is_empty()).map(str::to_lowercase) {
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

    /// Returns a warning for each tag that looks like a misspelling of one that gives rights.
    pub fn doubtful_tags(&self, user: &Name) -> Vec<String> {
        let others = self.tags.iter().flatten().filter(|tag| !TAGS.contains(&tag.as_str()));
        let doubt = |tag: &String| {
            let nearest = crate::text::closest(&tag.to_lowercase(), TAGS.into_iter())?;
            Some(format!(
                "user '{user}': the tag '{}' gives no rights; did you mean '{nearest}'?",
                Name::from(tag.as_str())
            ))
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
    joined(
        declared(metadata, name, user),
        json!({ "password_hash": user.account.password.as_ref().map_or("", |_| HIDDEN) }),
    )
}
