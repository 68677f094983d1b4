//! The filters that differ between MiniJinja and Jinja2, as Jinja2 has them.

use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value, filters};

use super::{methods, python};

/// The filters that give a [`generator`].
pub(super) const GENERATORS: [&str; 7] =
    ["map", "select", "reject", "selectattr", "rejectattr", "unique", "items"];

pub(super) fn install(environment: &mut Environment<'_>) {
    environment.remove_filter("pprint");
    environment.add_filter("string", string);
    environment.add_filter("format", format);
    environment.add_filter("indent", indent);
    environment.add_filter("join", join);
    environment.add_filter("escape", escape);
    environment.add_filter("e", escape);
    environment.add_filter("default", default);
    environment.add_filter("d", default);
    environment.add_filter("safe", |state: &State, value: &Value| {
        python::str(state, value).map(Value::from_safe_string)
    });
    environment.add_filter("trim", |state: &State, value: &Value, chars: Option<&str>| {
        Ok(methods::strip(&string(state, value)?, "strip", chars))
    });

    // These take any value for its text, which Python spells in its own way.
    for (name, filter) in [
        ("upper", Value::from_function(filters::upper)),
        ("lower", Value::from_function(filters::lower)),
        ("capitalize", Value::from_function(filters::capitalize)),
    ] {
        environment.add_filter(name, move |state: &mut State, value: &Value| {
            let text = string(state, value)?;
            filter.call(state, &[text])
        });
    }
    let list = Value::from_function(filters::list);
    environment.add_filter("list", move |state: &mut State, value: Value| {
        list.call(state, &[iterable(value)?])
    });
    let eager = [
        Value::from_function(filters::map),
        Value::from_function(filters::select),
        Value::from_function(filters::reject),
        Value::from_function(filters::selectattr),
        Value::from_function(filters::rejectattr),
        Value::from_function(filters::unique),
        Value::from_function(filters::items),
    ];
    for (name, filter) in GENERATORS.into_iter().zip(eager) {
        environment.add_filter(name, move |state: &mut State, args: Rest<ValueOrKwargs>| {
            generator(&filter.call(state, &args.into_values())?)
        });
    }
}

/// Python's generator is true even if empty, has no length, is not JSON, and can be read once.
fn generator(items: &Value) -> Result<Value, Error> {
    let mut items = items.try_iter()?;
    Ok(Value::make_one_shot_iterator(std::iter::from_fn(move || items.next())))
}

pub(super) fn is_generator(value: &Value) -> bool {
    value.kind() == ValueKind::Iterable && value.len().is_none()
}

/// What a loop over `value` goes through. Python cannot loop over `None`, and Jinja2 reads a
/// generator ahead to know `loop.length`.
pub(super) fn iterable(value: Value) -> Result<Value, Error> {
    if value.is_none() {
        return Err(Error::new(ErrorKind::InvalidOperation, "none is not iterable"));
    }
    if is_generator(&value) { Ok(value.try_iter()?.collect()) } else { Ok(value) }
}

pub(super) fn string(state: &State, value: &Value) -> Result<Value, Error> {
    match value.kind() {
        ValueKind::String => Ok(value.clone()),
        _ => python::str(state, value).map(Value::from),
    }
}

/// MiniJinja's own `%s` would spell the floats in a list or an object as Rust does.
fn format(state: &mut State, text: &Value, args: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let by_name = text.as_str().is_some_and(|text| text.contains("%("));
    let spelled = args.into_values().into_iter().map(|arg| match arg.kind() {
        ValueKind::Seq | ValueKind::Map if !by_name => string(state, &arg).map(Into::into),
        _ => Ok(arg.into()),
    });
    let args = Rest(spelled.collect::<Result<_, Error>>()?);
    filters::format(state, text, args)
}

/// Jinja2 keeps a final line break, and leaves blank lines and the first one alone unless asked.
fn indent(state: &State, text: &str, args: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let args = args.into_values();
    let (width, first, blank, named): (Option<Value>, Option<Value>, Option<Value>, Kwargs) =
        from_args(&args)?;
    let width = width.or(named.get("width")?).unwrap_or(4.into());
    let first = first.or(named.get("first")?).is_some_and(|first| first.is_true());
    let blank = blank.or(named.get("blank")?).is_some_and(|blank| blank.is_true());
    let (unit, times) = match width.as_str() {
        Some(text) => (text, 1),
        None => (" ", width.as_usize().unwrap_or(0)),
    };
    let mut indented = String::with_capacity(text.len());
    for (place, line) in python::lines(&format!("{text}\n")).enumerate() {
        if place > 0 {
            indented.push('\n');
        }
        let is_indented = if place == 0 { first } else { blank || !line.is_empty() };
        if is_indented {
            state.consume_fuel(1 + unit.len().saturating_mul(times) as u64 / 64)?;
            indented += &unit.repeat(times);
        }
        indented += line;
    }
    Ok(indented)
}

fn join(
    state: &State,
    items: Value,
    separator: Option<&str>,
    attribute: Option<&str>,
    named: Kwargs,
) -> Result<String, Error> {
    let separator = separator.or(named.get("d")?).unwrap_or_default();
    let attribute = attribute.or(named.get("attribute")?);
    let mut joined = String::new();
    for (place, mut item) in iterable(items)?.try_iter()?.enumerate() {
        for key in attribute.into_iter().flat_map(|path| path.split('.')) {
            item = item.get_item(&key.parse::<u64>().map_or_else(|_| key.into(), Value::from))?;
        }
        let item = string(state, &item)?;
        let pieces = [if place > 0 { separator } else { "" }, item.as_str().unwrap_or_default()];
        state.consume_fuel(1 + (pieces[0].len() + pieces[1].len()) as u64 / 64)?;
        joined.extend(pieces);
    }
    Ok(joined)
}

pub(super) fn escape(state: &State, value: &Value) -> Result<Value, Error> {
    if value.is_safe() {
        return Ok(value.clone());
    }
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&#34;"), ('\'', "&#39;")];
    let replace = |text: String, (c, entity)| text.replace(c, entity);
    Ok(Value::from_safe_string(entities.into_iter().fold(python::str(state, value)?, replace)))
}

/// MiniJinja's own takes no arguments by name. `args` is a list because `none` is a usual default.
fn default(value: Value, args: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let args = args.into_values();
    let (args, named): (&[Value], Kwargs) = from_args(&args)?;
    let argument = |place: usize, name| match args.get(place) {
        Some(value) => Some(value.clone()),
        None if named.has(name) => named.peek::<Value>(name).ok(),
        None => None,
    };
    let replaces_false = argument(1, "boolean").is_some_and(|boolean| boolean.is_true());
    if value.is_undefined() || (replaces_false && !value.is_true()) {
        return Ok(argument(0, "default_value").unwrap_or_else(|| "".into()));
    }
    Ok(value)
}
