//! The requests that RabbitMQ's clients send to the `/management` node, and its responses. They follow HTTP over AMQP.

use super::{Address, Descriptor, Value, Writer};
use crate::Name;
use crate::archive::{Cursor, Malformed};
use crate::command::QueueDescription;
use crate::log::{Binding, Destination, ExchangeDefinition, QueueDefinition};
use crate::message::{Table, TableRef};
use percent_encoding::percent_decode;

pub const ADDRESS: &[u8] = b"/management";

/// The limit on a request, which is that on a declaration in 0-9-1.
pub const REQUEST_BYTES_MAX: usize = 128 << 10;

#[derive(Debug, PartialEq)]
pub enum Operation {
    GetQueue(Name),
    PutQueue(Name, QueueDefinition),
    PurgeQueue(Name),
    DeleteQueue(Name),
    PutExchange(Name, ExchangeDefinition),
    DeleteExchange(Name),
    /// The binding's arguments are left empty.
    GetBindings(Binding),
    Bind(Binding),
    Unbind(Binding),
    PutToken(Vec<u8>),
}

/// A response's content.
pub enum Body<'a> {
    Nothing,
    Text(&'a str),
    MessageCount(u64),
    Queue { name: &'a Name, virtual_host: &'a Name, description: &'a QueueDescription, nodes: Nodes },
    Bindings(&'a [Binding]),
}

/// The names of the nodes that hold a virtual host.
#[derive(Default)]
pub struct Nodes {
    pub leader: Option<String>,
    pub replicas: Vec<String>,
}

/// Returns the request's id, encoded, and what it asks for or else what is wrong with it.
pub fn parse(payload: &[u8]) -> Result<(Vec<u8>, Result<Operation, String>), Malformed> {
    let (mut input, [mut properties, mut body], mut encoded) = (Cursor(payload), [Value::NULL; 2], Vec::new());
    // The sections may come in any order, since RabbitMQ's Python client puts an empty body first.
    while !input.0.is_empty() {
        let section = Value::read(&mut input)?;
        section.check()?;
        match section.descriptor() {
            Some(Descriptor::Properties) => properties = section,
            Some(Descriptor::Value | Descriptor::Data) => body = section.described(),
            _ => {}
        }
    }
    let [id, _, target, method] = properties.fields()?;
    Writer::new(&mut encoded).copy(id);
    let [method, target] = [method, target].map(|field| field.as_text().unwrap_or_default());
    Ok((encoded, operation(method, target, body)))
}

fn operation(method: &[u8], target: &[u8], body: Value) -> Result<Operation, String> {
    let (path, query) = split(target, b'?');
    Ok(match (method, &Vec::from_iter(path.splitn(5, |byte| *byte == b'/'))[..]) {
        (b"GET", [[], b"queues", name]) => Operation::GetQueue(decoded(name)?),
        (b"PUT", [[], b"queues", name @ [_, ..]]) => {
            let [durable, exclusive, auto_delete, arguments] =
                entries(body, ["durable", "exclusive", "auto_delete", "arguments"])?;
            let (durable, exclusive, auto_delete) =
                (flag(durable, true)?, flag(exclusive, false)?, flag(auto_delete, false)?);
            Operation::PutQueue(
                decoded(name)?,
                QueueDefinition { durable, exclusive, auto_delete, arguments: table(arguments)? },
            )
        }
        (b"DELETE", [[], b"queues", name, b"messages"]) => Operation::PurgeQueue(decoded(name)?),
        (b"DELETE", [[], b"queues", name]) => Operation::DeleteQueue(decoded(name)?),
        (b"PUT", [[], b"exchanges", name]) => {
            let [kind, durable, auto_delete, internal, arguments] =
                entries(body, ["type", "durable", "auto_delete", "internal", "arguments"])?;
            let (durable, auto_delete, internal) =
                (flag(durable, true)?, flag(auto_delete, false)?, flag(internal, false)?);
            let (kind, arguments) = (text(kind)?.unwrap_or("direct".into()), table(arguments)?);
            Operation::PutExchange(
                decoded(name)?,
                ExchangeDefinition { kind, durable, auto_delete, internal, arguments },
            )
        }
        (b"DELETE", [[], b"exchanges", name]) => Operation::DeleteExchange(decoded(name)?),
        (b"POST", [[], b"bindings"]) => {
            let [source, queue, exchange, key, arguments] =
                entries(body, ["source", "destination_queue", "destination_exchange", "binding_key", "arguments"])?;
            Operation::Bind(binding([text(source)?, text(queue)?, text(exchange)?, text(key)?], table(arguments)?)?)
        }
        // In a query a plus sign is a space.
        (b"GET", [[], b"bindings"]) => {
            Operation::GetBindings(located(&query.split(|byte| *byte == b'+').collect::<Vec<_>>().join(&b' '), b'&')?)
        }
        (b"DELETE", [[], b"bindings", location]) => Operation::Unbind(located(location, b';')?),
        (b"PUT", [[], b"auth", b"tokens"]) => {
            Operation::PutToken(body.as_binary().or(body.as_text()).ok_or("a token is binary")?.into())
        }
        _ => {
            return Err(format!(
                "there is no operation {} {}",
                Name::from(method),
                Name::from(&path[..path.len().min(200)])
            ));
        }
    })
}

fn split(text: &[u8], separator: u8) -> (&[u8], &[u8]) {
    text.iter().position(|byte| *byte == separator).map_or((text, &[]), |at| (&text[..at], &text[at + 1..]))
}

fn name(bytes: &[u8]) -> Result<Name, String> {
    match Name::from(bytes) {
        name if name.len() > u8::MAX.into() => Err("a name or a key is longer than the limit of 255 bytes".into()),
        name if name != name.without_line_breaks() => Err(format!("'{name}' has a line break")),
        name => Ok(name),
    }
}

fn decoded(part: &[u8]) -> Result<Name, String> {
    name(&Vec::from_iter(percent_decode(part)))
}

/// The entries of a map that may have only these, each with its name.
fn entries<'a, const N: usize>(
    map: Value<'a>,
    names: [&'static str; N],
) -> Result<[(&'static str, Value<'a>); N], String> {
    let mut keys = map.pairs().map(|(key, _)| key.as_text().unwrap_or_default());
    match keys.find(|key| names.iter().all(|name| name.as_bytes() != *key)) {
        _ if !map.is_map() && !map.is_null() => Err("the request's body is not a map".into()),
        Some(key) => Err(format!("'{}' is not one of {}", Name::from(&key[..key.len().min(200)]), names.join(", "))),
        None => Ok(names.map(|name| (name, map.entry(name)))),
    }
}

fn flag((name, value): (&str, Value), default: bool) -> Result<bool, String> {
    Ok(value.optional().map_err(|_| format!("'{name}' is not a boolean"))?.unwrap_or(default))
}

fn text((key, value): (&str, Value)) -> Result<Option<Name>, String> {
    value.optional().map_err(|_| format!("'{key}' is not a string"))?.map(name).transpose()
}

fn table((name, value): (&str, Value)) -> Result<Table, String> {
    (value.is_map() || value.is_null()).then(|| value.to_table()).ok_or_else(|| format!("'{name}' is not a map"))
}

fn binding([source, queue, exchange, key]: [Option<Name>; 4], arguments: Table) -> Result<Binding, String> {
    let destination = queue.map(Destination::Queue).or(exchange.map(Destination::Exchange));
    let (source, destination) = source.zip(destination).ok_or("a binding has a source and a destination")?;
    Ok(Binding { source, destination, key: key.unwrap_or_default(), arguments })
}

/// Reads a binding out of a query, or out of what [`location`] has written.
fn located(text: &[u8], separator: u8) -> Result<Binding, String> {
    let find = |name: &str| {
        let mut parameters = text.split(|byte| *byte == separator).map(|parameter| split(parameter, b'='));
        parameters.find(|(key, _)| *key == name.as_bytes()).map(|(_, value)| value)
    };
    let [source, queue, exchange, key] = ["src", "dstq", "dste", "key"].map(|name| find(name).map(decoded).transpose());
    let arguments = Vec::from_iter(percent_decode(find("args").unwrap_or_default()));
    let arguments = TableRef::checked(&arguments).map_err(|_| "'args' is not that of a binding's location")?;
    binding([source?, queue?, exchange?, key?], arguments.iter().collect())
}

/// A binding's path. It holds the arguments themselves, so that a request to unbind needs no search.
fn location(Binding { source, destination, key, arguments }: &Binding) -> String {
    let (kind, name) = match destination {
        Destination::Queue(name) => ('q', name),
        Destination::Exchange(name) => ('e', name),
    };
    let [source, name, key, arguments] = [source, name, key, arguments.view().as_bytes()].map(Address::escape);
    format!("/bindings/src={source};dst{kind}={name};key={key};args={arguments}")
}

/// A response's payload. `id` is what [`parse`] has returned.
pub fn response(id: &[u8], status: u16, body: Body) -> Vec<u8> {
    let (mut out, id) = (Vec::new(), Value::read(&mut Cursor(id)).unwrap_or(Value::NULL));
    let mut writer = Writer::new(&mut out);
    writer
        .describe(Descriptor::Properties)
        .list(|it| _ = it.null().null().null().string(status.to_string()).null().copy(id));
    writer.describe(Descriptor::ApplicationProperties).map(|it| _ = it.string("http:response").string("1.1"));
    writer.describe(Descriptor::Value);
    match body {
        Body::Nothing => writer.null(),
        Body::Text(text) => writer.string(text),
        Body::MessageCount(count) => writer.map(|it| _ = it.string("message_count").ulong(count)),
        Body::Queue { name, virtual_host, description, nodes } => writer.map(|it| {
            let QueueDescription { definition, kind, messages, consumers } = description;
            it.string("name").string(&**name).string("vhost").string(&**virtual_host).string("type").string(&**kind);
            it.string("message_count").ulong(*messages).string("consumer_count").uint(*consumers as u32);
            it.string("durable")
                .bool_in_a_byte(definition.durable)
                .string("auto_delete")
                .bool_in_a_byte(definition.auto_delete);
            it.string("exclusive")
                .bool_in_a_byte(definition.exclusive)
                .string("arguments")
                .table(definition.arguments.view());
            it.string("replicas").strings(&nodes.replicas);
            nodes.leader.iter().for_each(|leader| _ = it.string("leader").string(leader));
        }),
        Body::Bindings(bindings) => writer.list(|list| bindings.iter().for_each(|binding| put_binding(list, binding))),
    };
    out
}

fn put_binding(writer: &mut Writer, binding: &Binding) {
    writer.map(|it| {
        match &binding.destination {
            Destination::Queue(name) => it.string("destination_queue").string(&**name),
            Destination::Exchange(name) => it.string("destination_exchange").string(&**name),
        };
        it.string("source").string(&*binding.source).string("binding_key").string(&*binding.key);
        it.string("arguments").table(binding.arguments.view()).string("location").string(location(binding));
    });
}
