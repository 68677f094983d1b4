//! Jinja2's meaning of the operators that `rewrite` replaces with calls.

use std::sync::Arc;

use minijinja::value::{Object, ObjectRepr, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value};

use super::filters::{escape, iterable, string};

pub(super) const CONCAT: &str = "jinja_concat";
pub(super) const ADD: &str = "jinja_add";
pub(super) const SUMMAND: &str = "jinja_summand";
pub(super) const ITERABLE: &str = "jinja_iterable";
pub(super) const ATTRIBUTE: &str = "jinja_attribute";
pub(super) const SLICED: &str = "jinja_sliced";
pub(super) const ITEM: &str = "jinja_item";

/// The methods of a dict that Jinja2's sandbox lets a template see. JSON Schema has a key `items`.
pub(super) const DICT_METHODS: [&str; 5] = ["items", "keys", "values", "get", "copy"];

pub(super) fn install(environment: &mut Environment<'_>) {
    environment.add_filter(CONCAT, concat);
    environment.add_filter(ADD, add);
    environment.add_filter(SUMMAND, summand);
    environment.add_filter(ITERABLE, iterable);
}

/// `~` spells its operands as Python does.
fn concat(state: &State, left: &Value, right: &Value) -> Result<String, Error> {
    let (left, right) = (string(state, left)?, string(state, right)?);
    Ok([left.as_str(), right.as_str()].map(Option::unwrap_or_default).concat())
}

/// `+` escapes the HTML in a text that it adds to one marked `safe`.
fn add(state: &State, left: &Value, right: &Value) -> Result<Value, Error> {
    use ValueKind::{Bool, Iterable, Number, Seq, String};
    match (left.kind(), right.kind()) {
        (String, String) if left.is_safe() || right.is_safe() => {
            concat(state, &escape(state, left)?, &escape(state, right)?)
                .map(Value::from_safe_string)
        }
        (String, String) => concat(state, left, right).map(Value::from),
        (Seq | Iterable, Seq | Iterable) => {
            paid_list(state, left.try_iter()?.chain(right.try_iter()?).collect())
        }
        (Number | Bool, Number | Bool) => {
            let integer = |value: &Value| match value.kind() {
                Bool => Some(i128::from(value.is_true())),
                _ if value.is_integer() => i128::try_from(value.clone()).ok(),
                _ => None,
            };
            match integer(left).zip(integer(right)).and_then(|(a, b)| a.checked_add(b)) {
                Some(sum) => Ok(sum.into()),
                None => Ok((f64::try_from(left.clone())? + f64::try_from(right.clone())?).into()),
            }
        }
        _ => Err(Error::from(ErrorKind::InvalidOperation)),
    }
}

/// Only a text can be added to one. Like the addition, this is paid for by its length.
fn summand(state: &State, value: &Value) -> Result<Value, Error> {
    let text = value.as_str().ok_or_else(|| Error::from(ErrorKind::InvalidOperation))?;
    state.consume_fuel(text.len() as u64 / 64)?;
    Ok(value.clone())
}

/// A slice of a list is a list. MiniJinja's is a lazy view, which takes linear time to index, and
/// which nests deeper each time that a template slices a list it has built from a slice.
pub(super) fn sliced(state: &State, slice: &Value) -> Result<Value, Error> {
    if slice.kind() != ValueKind::Iterable {
        return Ok(slice.clone());
    }
    paid_list(state, slice.try_iter()?.collect())
}

fn paid_list(state: &State, items: Vec<Value>) -> Result<Value, Error> {
    state.consume_fuel(items.len() as u64 / 4)?;
    Ok(items.into())
}

/// `value.key` finds a dict's method before its member.
pub(super) fn attribute(value: &Value, key: &str) -> Result<Value, Error> {
    match value.kind() {
        ValueKind::Map => Ok(Value::from_object(Method)),
        _ => value.get_attr(key),
    }
}

/// `value['key']` finds a dict's method if there is no such member.
pub(super) fn item(value: &Value, key: &str) -> Result<Value, Error> {
    let member = value.get_attr(key)?;
    if member.is_undefined() { attribute(value, key) } else { Ok(member) }
}

/// A method that a template names without calling it: defined and true, and nothing more.
#[derive(Debug)]
struct Method;

impl Object for Method {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }
}
