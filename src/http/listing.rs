//! Filtering, sorting, paging and choosing columns, as RabbitMQ's query parameters ask.

use super::{Problem, Reply, call::Call};
use crate::client::api::LEFT_OUT_HEADER;
use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use lockstep_protocol::Name;
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use serde_json::{Value, json};
use std::borrow::Cow;
use std::cmp::Ordering;
use std::fmt::Write;

/// Proxies refuse long headers.
const LEFT_OUT_BYTES_MAX: usize = 2000;
const PAGE_SIZE_DEFAULT: usize = 100;
const PAGE_SIZE_MAX: usize = 500;
/// The most samples of one figure over all the items of an answer. An item has up to 11 figures.
const SAMPLES_MAX: usize = 25_000;

/// What `disable_stats` leaves out, beside every figure that has a rate.
const STATISTICS: [&str; 4] = ["message_stats", "queue_totals", "churn_rates", "consumer_details"];
/// What `enable_queue_totals` keeps all the same.
const QUEUE_TOTALS: [&str; 3] = ["messages", "messages_ready", "messages_unacknowledged"];

const ALIASES: [&str; 12] = [
    "user",
    "user_provided_name",
    "client_id",
    "container_id",
    "client_properties.product",
    "consumer_tag",
    "queue.name",
    "channel_details.name",
    "channel_details.user",
    "channel_details.client_name",
    "connection_details.client_name",
    "cause",
];

/// A row of a list. It is described only if it is on the page that was asked for.
pub(super) trait Row {
    fn name(&self) -> Cow<'_, str>;
    fn describe(&self) -> Value;

    /// What the parameter `search` looks at beside the name.
    fn aliases(&self) -> Vec<String> {
        let described = self.describe();
        ALIASES.iter().filter_map(|column| column_of(&described, column)?.as_str()).map(String::from).collect()
    }

    fn sort_key(&self, column: &str) -> Value {
        column_of(&self.describe(), column).cloned().unwrap_or_default()
    }
}

/// A row that has a name, and a function that describes it.
pub(super) struct Lazy<F>(pub String, pub F);

impl<F: Fn() -> Value> Row for Lazy<F> {
    fn name(&self) -> Cow<'_, str> {
        (&self.0).into()
    }

    fn describe(&self) -> Value {
        self.1()
    }
}

impl Row for Value {
    fn name(&self) -> Cow<'_, str> {
        self["name"].as_str().unwrap_or_default().into()
    }

    fn describe(&self) -> Value {
        self.clone()
    }
}

impl Call {
    pub fn one(&self, object: Value) -> Reply {
        Ok(self.marked(Json(self.columns(object))))
    }

    /// Adds a header that names the virtual hosts that were left out, as many as fit.
    fn marked(&self, response: impl IntoResponse) -> Response {
        let (left_out, mut response, mut names) = (self.left_out.lock(), response.into_response(), String::new());
        for name in left_out.iter() {
            if names.len() < LEFT_OUT_BYTES_MAX {
                let separator = if names.is_empty() { "" } else { ", " };
                let _ = write!(names, "{separator}{}", percent_encode(name, NON_ALPHANUMERIC));
            }
        }
        if let Some(names) = HeaderValue::from_str(&names).ok().filter(|_| !left_out.is_empty()) {
            response.headers_mut().insert(LEFT_OUT_HEADER, names);
        }
        response
    }

    pub fn list<R: Row>(&self, rows: impl IntoIterator<Item = R>) -> Reply {
        let mut rows = Vec::from_iter(rows);
        let total_count = rows.len();
        for key in ["name", "search"] {
            let Some(wanted) = self.query.get(key).filter(|wanted| !wanted.is_empty()) else { continue };
            let pattern = if self.flag("use_regex") { wanted.clone() } else { regex::escape(wanted) };
            let pattern = regex::RegexBuilder::new(&pattern).case_insensitive(true).size_limit(1 << 20).build();
            let pattern =
                pattern.map_err(|error| Problem::invalid(format!("'{key}' is not a usable pattern: {error}")))?;
            rows.retain(|row| {
                pattern.is_match(&row.name()) || key == "search" && row.aliases().iter().any(|it| pattern.is_match(it))
            });
        }
        if let Some(column) = self.query.get("sort").filter(|column| !column.is_empty()) {
            let mut keyed: Vec<_> = rows.into_iter().map(|row| (row.sort_key(column), row)).collect();
            keyed.sort_by(|(left, _), (right, _)| compare(left, right));
            rows = keyed.into_iter().map(|(_, row)| row).collect();
        }
        if self.flag("sort_reverse") {
            rows.reverse();
        }
        let described = |row: &R| self.columns(row.describe());
        if !self.query.contains_key("page") {
            self.check_samples(rows.len())?;
            // Rows are written one at a time, since the text is far smaller than the JSON values.
            let mut text = String::from("[");
            for (number, row) in rows.iter().enumerate() {
                let _ = write!(text, "{}{}", if number == 0 { "" } else { "," }, described(row));
            }
            return Ok(self.marked(([(header::CONTENT_TYPE, "application/json")], text + "]")));
        }
        let (page, page_size) = self.page()?;
        let page_count = rows.len().div_ceil(page_size);
        if page > page_count.max(1) {
            let reason = format!("there is no page {page}; the last is {page_count}");
            return Err(Problem::new(StatusCode::BAD_REQUEST, "page_out_of_range", reason));
        }
        self.check_samples(page_size.min(rows.len()))?;
        let items: Vec<_> = rows.iter().skip((page - 1) * page_size).take(page_size).map(described).collect();
        let page = json!({
            "total_count": total_count, "filtered_count": rows.len(), "item_count": items.len(),
            "page": page, "page_size": page_size, "page_count": page_count, "items": items,
            "unavailable_vhosts": Value::from_iter(self.left_out.lock().iter().map(Name::to_text)),
        });
        Ok(self.marked(Json(page)))
    }

    /// Refuses a list whose samples would take more memory than an answer should.
    fn check_samples(&self, items: usize) -> Reply<()> {
        match self.windows.samples_max() {
            each if each * items <= SAMPLES_MAX => Ok(()),
            each => Err(Problem::invalid(format!(
                "{each} samples for each of {items} items are over the limit of {SAMPLES_MAX}; ask for fewer, or for a smaller page"
            ))),
        }
    }

    fn drop_statistics(&self, fields: &mut serde_json::Map<String, Value>) {
        let rates = fields.iter().filter(|(_, value)| value.get("rate").is_some());
        for figure in Vec::from_iter(rates.filter_map(|(key, _)| key.strip_suffix("_details").map(String::from))) {
            fields.remove(&format!("{figure}_details"));
            if !(self.flag("enable_queue_totals") && QUEUE_TOTALS.contains(&&*figure)) {
                fields.remove(&figure);
            }
        }
        fields.retain(|key, _| !STATISTICS.contains(&&**key));
    }

    fn page(&self) -> Reply<(usize, usize)> {
        let number = |key, default| self.query.get(key).map_or(Ok(default), |text: &String| text.parse());
        match [number("page", 1), number("page_size", PAGE_SIZE_DEFAULT)] {
            [Ok(page @ 1..), Ok(size @ 1..=PAGE_SIZE_MAX)] => Ok((page, size)),
            _ => {
                let reason = format!("'page' counts from 1, and 'page_size' is from 1 to {PAGE_SIZE_MAX}");
                Err(Problem::new(StatusCode::BAD_REQUEST, "invalid_pagination_parameters", reason))
            }
        }
    }

    fn columns(&self, object: Value) -> Value {
        let mut object = super::json::without_nulls(object);
        if let Some(fields) = object.as_object_mut().filter(|_| self.flag("disable_stats")) {
            self.drop_statistics(fields);
        }
        let Some(columns) = self.query.get("columns").filter(|columns| !columns.is_empty()) else { return object };
        let mut chosen = json!({});
        for (column, value) in columns.split(',').filter_map(|column| Some((column, column_of(&object, column)?))) {
            *column.split('.').fold(&mut chosen, |place, key| &mut place[key]) = value.clone();
        }
        chosen
    }
}

fn column_of<'a>(object: &'a Value, column: &str) -> Option<&'a Value> {
    column.split('.').try_fold(object, |inner, key| inner.get(key))
}

fn compare(left: &Value, right: &Value) -> Ordering {
    let number = |value: &Value| value.as_f64().or(value.as_bool().map(f64::from)).unwrap_or(f64::NEG_INFINITY);
    number(left).total_cmp(&number(right)).then_with(|| left.as_str().cmp(&right.as_str()))
}
