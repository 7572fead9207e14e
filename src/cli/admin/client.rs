//! The cluster that a command works on, and how the command shows what it gets.

use super::output::{self, Column, View};
use super::{CliError, Done, Target};
use crate::client::api::{ApiClient, Flags, Handling, Remote};
use lockstep_protocol::Name;
use serde_json::Value;
use std::io::Write;

const FLAGS: Flags =
    Flags { url: "--url", url_variable: "LOCKSTEP_URL", password_variable: "LOCKSTEP_PASSWORD", ca: "--ca" };
const HANDLING: Handling = Handling { warn: |warning| eprintln!("warning: {warning}"), bytes_max: usize::MAX };

pub(super) struct Client {
    api: ApiClient,
    pub wants_json: bool,
    pub vhost: Option<String>,
    pub view: View,
}

impl std::ops::Deref for Client {
    type Target = ApiClient;

    fn deref(&self) -> &ApiClient {
        &self.api
    }
}

impl Client {
    pub fn new(Target { url, ca, vhost, json }: Target) -> Result<Self, CliError> {
        let remote = Remote::new(&FLAGS, url.as_deref().unwrap_or("127.0.0.1"), FLAGS.password_in_environment(), ca)?;
        let api = ApiClient::remote(remote, HANDLING)?;
        Ok(Self { api, wants_json: json, vhost, view: View::default() })
    }

    pub fn list(&self, path: &[&str], columns: &[Column]) -> Done {
        self.show(&self.get(path)?, columns)
    }

    pub fn show(&self, rows: &Value, columns: &[Column]) -> Done {
        let rows = &self.view.arrange(rows, columns)?;
        if self.wants_json { output::json(rows) } else { output::table(rows, columns) }
    }

    /// Prints what was done, unless the output is JSON.
    pub fn report(&self, sentence: impl Into<Name>) -> Done {
        if self.wants_json { Ok(()) } else { Ok(writeln!(std::io::stdout(), "{}", sentence.into())?) }
    }

    pub fn with_view(self, view: View) -> Self {
        Self { view, ..self }
    }

    /// Returns the virtual host for a command that acts on one.
    pub fn home(&self) -> &str {
        self.vhost.as_deref().unwrap_or("/")
    }

    /// Returns the path of a list, which covers all virtual hosts unless one was named.
    pub fn everywhere<'a>(&'a self, kind: &'a str) -> Vec<&'a str> {
        [kind].into_iter().chain(self.vhost.as_deref()).collect()
    }
}
