//! Who may log in, and what they may then do. A plugin that does not answer refuses the login; it is never skipped.

mod rights;

pub(crate) use rights::Rights;

use crate::shared::context::Context;
use crate::shared::credentials::Refusal;
use crate::shared::hooks::{Access, Login, Need, Principal};
use lockstep_protocol::Name;
use lockstep_protocol::machine::Metadata;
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
    /// Whether this is one of the broker's own users. Any other was let in by a plugin, and only plugins restrict it.
    pub is_listed: bool,
}

pub(crate) async fn authenticate(
    context: &Context,
    metadata: &Metadata,
    user: Name,
    proof: Proof<'_>,
    remote: SocketAddr,
) -> Result<Authenticated, Refusal> {
    context.missing_plugin_in(metadata).map_or(Ok(()), |reason| Err(Refusal::Unavailable(reason)))?;
    let is_listed = metadata.users.contains_key(&user);
    let verdict = match proof {
        Proof::Password(password) => check_password(context, metadata, &user, password, remote).await,
        Proof::Certificate if is_listed => check_origin(&user, remote),
        Proof::Certificate => Err(Refusal::Denied("the certificate names no user of this broker".into())),
    };
    verdict.inspect_err(|_| context.meters.failed_logins.add(1)).map(|()| Authenticated { user, remote, is_listed })
}

/// Asks the plugins in turn, and takes the first verdict. If none gives one, the broker's own users are tried.
async fn check_password(
    context: &Context,
    metadata: &Metadata,
    user: &Name,
    password: &[u8],
    remote: SocketAddr,
) -> Result<(), Refusal> {
    let hash = metadata.users.get(user).and_then(|user| user.account.password.as_ref());
    let guess = context.throttle.guess(remote.ip(), user, context.passwords.fingerprint(hash, password));
    guess.wait_for_turn().await?;
    for hook_queue in &context.plugins.hooks.authenticators {
        // A name that is not text could pass for another, and an empty one for the broker itself.
        let name = std::str::from_utf8(user).ok().filter(|name| !name.is_empty()).ok_or(Refusal::WrongCredentials)?;
        if let Some(verdict) = hook_queue.call(Login::new(name, password, remote)).await?.verdict {
            return guess.settle(verdict.map_err(|reason| Refusal::Denied(Name::from(reason).to_string())));
        }
    }
    let verdict = match hash {
        Some(hash) => context.passwords.verify(&*context.platform, user, hash, password, &guess).await,
        None => Err(Refusal::WrongCredentials),
    };
    guess.settle(verdict).and_then(|()| check_origin(user, remote))
}

fn check_origin(user: &Name, remote: SocketAddr) -> Result<(), Refusal> {
    let is_stray_guest = **user == *GUEST.as_bytes() && !remote.ip().to_canonical().is_loopback();
    if is_stray_guest { Err(Refusal::LoopbackOnly) } else { Ok(()) }
}

/// Checks that the user may use the virtual host at all.
pub(crate) async fn admit(
    context: &Context,
    authenticated: &Authenticated,
    virtual_host: &Name,
) -> Result<(), Refusal> {
    if authenticated.is_listed {
        Rights::of(&*context.metadata().await, &authenticated.user, virtual_host).map_err(Refusal::Denied)?;
    }
    for hook_queue in &context.plugins.hooks.authorizers {
        let principal = Principal::new(&authenticated.user, virtual_host, Some(authenticated.remote));
        if let Some(denial) = hook_queue.call(Access::new(principal, Need::VIRTUAL_HOST)).await?.denial() {
            return Err(Refusal::Denied(denial));
        }
    }
    Ok(())
}
