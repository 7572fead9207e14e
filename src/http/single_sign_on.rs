//! The two routes by which the web page logs in at an OAuth 2 issuer. They need no login themselves.

use super::Api;
use super::problem::{Problem, Reply};
use crate::input::Object;
use axum::{Json, extract::State, response::IntoResponse};
use bytes::Bytes;
use serde_json::json;
use std::sync::Arc;
use tokio::sync::Semaphore;

/// Anybody can ask for a token, so only this many requests go to the issuer at a time.
static TURNS: Semaphore = Semaphore::const_new(4);

pub(super) const REQUEST_BYTES_MAX: usize = 64 << 10;

pub(super) async fn settings(State(api): State<Arc<Api>>) -> Reply {
    let login = match &api.oauth2 {
        Some(oauth2) => oauth2.login_settings().await.map_err(|refusal| Problem::unavailable(refusal.to_string()))?,
        None => None,
    };
    Ok(Json(json!({ "oauth_enabled": login.is_some(), "login": login })).into_response())
}

/// Exchanges an authorization code or a refresh token. No other grant is passed on, since it would act as the client.
pub(super) async fn token(State(api): State<Arc<Api>>, body: Bytes) -> Reply {
    let (oauth2, body) =
        (api.oauth2.as_ref().ok_or_else(|| Problem::missing("there is no OAuth 2 issuer"))?, Object::parse(&body)?);
    let grant = match body.get("refresh_token")? {
        Some(token) => vec![("grant_type", "refresh_token"), ("refresh_token", token)],
        None => vec![
            ("grant_type", "authorization_code"),
            ("code", body.require("code")?),
            ("code_verifier", body.require("code_verifier")?),
            ("redirect_uri", body.require("redirect_uri")?),
        ],
    };
    let _turn = TURNS.try_acquire().map_err(|_| Problem::unavailable("too many logins are under way; try again"))?;
    let answer = oauth2.ask_for_token(&grant).await.map_err(|refusal| Problem::unavailable(refusal.to_string()))?;
    if !answer["access_token"].is_string() {
        let error = lockstep_protocol::Name::from(format!("{:.100}", answer["error"].as_str().unwrap_or_default()));
        let advice = if *error == *b"invalid_client" { "; check 'client_id' and 'client_secret_file'" } else { "" };
        tracing::warn!("the issuer gives the page no token: {error}{advice}");
        return Err(Problem::denied(format!("the issuer gives no token: {error}")));
    }
    let shown = ["access_token", "refresh_token", "expires_in"].map(|key| (key, answer[key].clone()));
    Ok(Json(serde_json::Value::from_iter(shown)).into_response())
}
