//! Who may log in, and what they may then do. A plugin that does not answer refuses the login; it is never skipped.

mod rights;

pub(crate) use rights::Rights;

use crate::shared::auth_backend::AuthSource;
use crate::shared::context::Context;
use crate::shared::credentials::Refusal;
use crate::shared::hooks::{Access, Login, Need, Principal};
use lockstep_protocol::Name;
use lockstep_protocol::machine::Metadata;
use lockstep_protocol::peer::{Authority, External};
use std::net::SocketAddr;

/// The default user. Its password is well known, so it may log in only over loopback.
pub const GUEST: &str = "guest";

pub enum Proof<'a> {
    Password(&'a [u8]),
    /// A verified client certificate names the user.
    Certificate,
}

/// A user who has logged in.
#[derive(Clone, Debug)]
pub struct Authenticated {
    pub user: Name,
    pub remote: SocketAddr,
    pub authority: Authority,
}

impl Authenticated {
    /// The user's tags. One whom a plugin has let in may use the management API for what is its own.
    pub fn tags(&self, metadata: &Metadata) -> Vec<String> {
        match &self.authority {
            Authority::Plugins => vec!["management".into()],
            Authority::Internal => metadata.users.get(&self.user).map(|it| it.account.tags.clone()).unwrap_or_default(),
            Authority::Backend(external) => external.tags.clone(),
        }
    }
}

pub(crate) async fn authenticate(
    context: &Context,
    metadata: &Metadata,
    user: Name,
    proof: Proof<'_>,
    remote: SocketAddr,
) -> Result<Authenticated, Refusal> {
    context.missing_plugin_in(metadata).map_or(Ok(()), |reason| Err(Refusal::Unavailable(reason)))?;
    let sources = &context.settings.auth_sources;
    let verdict = match proof {
        // A token cannot be guessed, so failures with one slow nobody down.
        Proof::Password(token)
            if let Some(source) = sources.iter().find(|it| it.backend().is_some_and(|it| it.is_own_token(token))) =>
        {
            ask_backend(context, source, (metadata, remote), &user, token).await
        }
        Proof::Password(password) => check_password(context, metadata, &user, password, remote).await,
        Proof::Certificate if metadata.users.contains_key(&user) => internal(user, remote),
        Proof::Certificate => Err(Refusal::Denied("the certificate names no user of this broker".into())),
    };
    let (user, authority) = verdict.inspect_err(|_| context.meters.failed_logins.add(1))?;
    Ok(Authenticated { user, remote, authority })
}

/// Accepts an internal user who has proved who it is, unless it is the default user and is not local.
fn internal(user: Name, remote: SocketAddr) -> Result<(Name, Authority), Refusal> {
    let is_stray_guest = *user == *GUEST.as_bytes() && !remote.ip().to_canonical().is_loopback();
    if is_stray_guest { Err(Refusal::LoopbackOnly) } else { Ok((user, Authority::Internal)) }
}

/// Asks the plugins in turn, and takes the first verdict. If none gives one, the chain of sources is tried.
async fn check_password(
    context: &Context,
    metadata: &Metadata,
    user: &Name,
    password: &[u8],
    remote: SocketAddr,
) -> Result<(Name, Authority), Refusal> {
    let hash = metadata.users.get(user).and_then(|user| user.account.password.as_ref());
    let guess = context.throttle.guess(remote.ip(), user, context.passwords.fingerprint(hash, password));
    guess.wait_for_turn().await?;
    for hook_queue in &context.plugins.hooks.authenticators {
        // A name that is not text could pass for another, and an empty one for the broker itself.
        let name = std::str::from_utf8(user).ok().filter(|name| !name.is_empty()).ok_or(Refusal::WrongCredentials)?;
        if let Some(verdict) = hook_queue.call(Login::new(name, password, remote)).await?.verdict {
            guess.settle(verdict.map_err(|reason| Refusal::Denied(Name::from(reason).to_string())))?;
            let is_internal = metadata.users.contains_key(user);
            return Ok((user.clone(), if is_internal { Authority::Internal } else { Authority::Plugins }));
        }
    }
    let mut refusal = Refusal::WrongCredentials;
    for source in &context.settings.auth_sources {
        let verdict = match (source, hash) {
            (AuthSource::Internal, None) => continue,
            (AuthSource::Internal, Some(hash)) => {
                let verified = context.passwords.verify(&*context.platform, user, hash, password, &guess).await;
                verified.and_then(|()| internal(user.clone(), remote))
            }
            _ if let Err(refusal) = guess.check_before_asking() => Err(refusal),
            _ => ask_backend(context, source, (metadata, remote), user, password).await,
        };
        match verdict {
            Ok(accepted) => return guess.settle(Ok(())).and(Ok(accepted)),
            // The most telling refusal is the first that is about more than the password.
            Err(next) if refusal == Refusal::WrongCredentials => refusal = next,
            Err(_) => {}
        }
    }
    guess.settle(Err(refusal.clone())).and(Err(refusal))
}

async fn ask_backend(
    context: &Context,
    source: &AuthSource,
    (metadata, remote): (&Metadata, SocketAddr),
    user: &Name,
    password: &[u8],
) -> Result<(Name, Authority), Refusal> {
    let (backend, user) = source.backend().zip(std::str::from_utf8(user).ok()).ok_or(Refusal::WrongCredentials)?;
    let (user, external) = backend.authenticate(user, password).await?;
    let admits_internal = context.settings.auth_sources.iter().any(|it| !matches!(it, AuthSource::Backend(_)));
    match (source, Name::from(user)) {
        // An empty name would pass for the broker itself.
        (_, user) if !(1..=255).contains(&user.len()) => {
            Err(Refusal::Denied("a user's name has 1 to 255 bytes".into()))
        }
        // Connections, quotas and `user_id` go by the name, so two users must not share one.
        (AuthSource::Backend(_), user) if admits_internal && metadata.users.contains_key(&user) => {
            Err(Refusal::Denied("an internal user has this name".into()))
        }
        (AuthSource::Backend(_), user) => Ok((user, Authority::Backend(external.into()))),
        (_, user) if metadata.users.contains_key(&user) => internal(user, remote),
        _ => Err(Refusal::Denied("this broker has no user of that name to take permissions from".into())),
    }
}

/// Asks the user's back end about an access, unless the user's rights are known. Returns why it is denied, if it is.
pub(crate) async fn ask_about(
    context: &Context,
    authority: &Authority,
    mut access: Access,
    is_topic: bool,
) -> Result<Option<String>, Refusal> {
    let Some(External { backend: name, tags, scopes: None, .. }) = authority.external() else { return Ok(None) };
    let mut backends = context.settings.auth_sources.iter().filter_map(AuthSource::backend);
    let missing = || Refusal::Unavailable(format!("node {} lacks the back end '{name}'", context.settings.name));
    if !backends.find(|it| it.name() == name).ok_or_else(missing)?.allows(&access, tags, is_topic).await? {
        access.deny(format!("the {name} back end denies it"));
    }
    Ok(access.denial())
}

/// Checks that the user may use the virtual host at all.
pub(crate) async fn admit(
    context: &Context,
    authenticated: &Authenticated,
    virtual_host: &Name,
) -> Result<(), Refusal> {
    let Authenticated { user, remote, authority } = authenticated;
    Rights::of(&*context.metadata().await, user, authority, virtual_host).map_err(Refusal::Denied)?;
    let access = || Access::new(Principal::new(user, virtual_host, Some(*remote)), Need::VIRTUAL_HOST);
    ask_about(context, authority, access(), false).await?.map_or(Ok(()), |denial| Err(Refusal::Denied(denial)))?;
    for hook_queue in &context.plugins.hooks.authorizers {
        if let Some(denial) = hook_queue.call(access()).await?.denial() {
            return Err(Refusal::Denied(denial));
        }
    }
    Ok(())
}
