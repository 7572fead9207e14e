//! Importing definitions: all of them are tried on copies of the state first, so that an invalid file changes nothing.

use super::plan::{Plan, Scope};
use crate::http::call::{blocking, keep_an_administrator};
use crate::http::problem::committed;
use crate::http::{Api, Problem, Reply};
use crate::input::Object;
use lockstep_protocol::log::MetadataCommand;
use lockstep_protocol::machine::{Metadata, Subject, VirtualHost};
use lockstep_protocol::{GroupId, Name};
use std::collections::BTreeMap;
use std::time::Duration;

/// The time limit for a whole file, which starts once a majority is known to be there.
const IMPORT_TIMEOUT: Duration = Duration::from_secs(600);

impl Api {
    /// Imports a file, and returns a line for each thing in it that is not honoured.
    pub(crate) async fn import(&self, file: Object, scope: Scope) -> Reply<Vec<String>> {
        let _turn = self.importing.lock().await;
        let plan = self.plan(file, scope).await?;
        self.apply(plan).await
    }

    pub(in crate::http) async fn plan(&self, file: Object, scope: Scope) -> Reply<Plan> {
        let ((metadata, states), extensions) = (self.present(&scope).await?, self.operator.extensions());
        blocking(move || Plan::of(file, scope, metadata, states, extensions)).await
    }

    /// Returns copies of the metadata and of the virtual hosts that an import may touch.
    pub(super) async fn present(&self, scope: &Scope) -> Reply<(Metadata, BTreeMap<Name, VirtualHost>)> {
        committed(self.operator.barrier(GroupId::METADATA)).await?;
        let (metadata, mut states) = (Metadata::clone(&*self.operator.metadata().await), BTreeMap::new());
        let is_in_scope = |name: &Name| scope.only.as_ref().or(scope.touched.as_ref()).is_none_or(|only| only == name);
        for (name, host) in metadata.virtual_hosts.iter().filter(|(name, _)| is_in_scope(name)) {
            states.insert(name.clone(), self.state(host.group, Subject::Everything).await?);
        }
        Ok((metadata, states))
    }

    pub(in crate::http) async fn apply(&self, plan: Plan) -> Reply<Vec<String>> {
        let Plan { users, commands, definitions, not_honoured, importer, .. } = plan;
        let (is_by_user, importer) = (importer.is_some(), importer.unwrap_or_else(|| "rmq-internal".into()));
        let changes = async {
            let (before, mut all) = (self.operator.metadata().await, Vec::new());
            for (name, wanted) in users {
                let account = Some(wanted.account(&self.operator, before.users.get(&name).map(|user| &**user)).await);
                all.push(MetadataCommand::User { name, account });
            }
            all.extend(commands);
            is_by_user.then(|| keep_an_administrator(&before, &all)).transpose()?;
            self.operator.register_as(&importer, &all).await;
            let metadata = self.operator.metadata().await;
            for (name, definitions) in definitions {
                let deleted = || Problem::invalid(format!("vhost '{name}' was deleted during the import"));
                self.operator.define_as(&importer, metadata.group_of(&name).ok_or_else(deleted)?, &definitions).await;
            }
            Reply::Ok(())
        };
        let stalled = |_| Problem::unavailable("the cluster stopped serving during the import; import the file again");
        tokio::time::timeout(IMPORT_TIMEOUT, changes).await.map_err(stalled)??;
        not_honoured.iter().for_each(|line| tracing::warn!("not honoured in the definitions: {line}"));
        Ok(not_honoured)
    }
}
