//! What an authentication back end has to provide.

use crate::runtime::BoxFuture;
use crate::shared::credentials::Refusal;
use crate::shared::hooks::Access;
use lockstep_protocol::peer::External;
use std::sync::Arc;

/// One link of the chain that a login is tried against, in order, until one accepts it.
#[derive(Clone, Debug)]
pub enum AuthSource {
    Internal,
    Backend(Arc<dyn AuthBackend>),
    /// The back end checks the password, and the internal user of the same name has the rights.
    BackendForInternal(Arc<dyn AuthBackend>),
}

/// Every call has to end by itself within a few seconds. A back end that is down refuses, and never accepts.
pub trait AuthBackend: Send + Sync {
    fn name(&self) -> &'static str;

    /// Whether the password is a token of this back end, in which case nobody else is shown it.
    fn is_own_token(&self, _password: &[u8]) -> bool {
        false
    }

    /// Returns the user's name, which a token may choose, and what the user may do.
    fn authenticate<'a>(
        &'a self,
        user: &'a str,
        password: &'a [u8],
    ) -> BoxFuture<'a, Result<(String, External), Refusal>>;

    /// Decides on an access of a user who has no scopes. The routing key counts only if the exchange is a topic one.
    fn allows<'a>(
        &'a self,
        _: &'a Access,
        _tags: &'a [String],
        _is_topic: bool,
    ) -> BoxFuture<'a, Result<bool, Refusal>> {
        Box::pin(async { Ok(false) })
    }
}

impl std::fmt::Debug for dyn AuthBackend {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name())
    }
}

impl AuthSource {
    pub(crate) fn backend(&self) -> Option<&dyn AuthBackend> {
        let (Self::Backend(backend) | Self::BackendForInternal(backend)) = self else { return None };
        Some(&**backend)
    }
}
