//! Objects for templates. Nearly all have a few members, which a list holds for less than a hash
//! table does.

use std::sync::Arc;

use minijinja::Value;
use minijinja::value::{Enumerator, Object, ObjectExt};

/// Past this many members, a search of the list would be slower than a hash.
const MAX_LISTED: usize = 12;

/// An object whose keys are strings. Of equal keys the last value counts, in the first one's place.
pub(crate) fn object<K: Into<Value>, V: Into<Value>>(
    members: impl IntoIterator<Item = (K, V)>,
) -> Value {
    let members =
        Vec::from_iter(members.into_iter().map(|(key, value)| (key.into(), value.into())));
    let repeats = |(at, (key, _)): (usize, &(Value, Value))| {
        members[..at].iter().any(|(earlier, _)| earlier.as_str() == key.as_str())
    };
    if members.len() > MAX_LISTED || members.iter().enumerate().any(repeats) {
        return Value::from_pairs(members);
    }
    Value::from_object(Listed(members))
}

#[derive(Debug)]
struct Listed(Vec<(Value, Value)>);

impl Object for Listed {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.get_value_by_str(key.as_str()?)
    }

    fn get_value_by_str(self: &Arc<Self>, key: &str) -> Option<Value> {
        let (_, value) = self.0.iter().find(|(name, _)| name.as_str() == Some(key))?;
        Some(value.clone())
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        self.mapped_rev_key_value_enumerator(|this| Box::new(this.0.iter().cloned()))
    }

    fn enumerator_len(self: &Arc<Self>) -> Option<usize> {
        Some(self.0.len())
    }
}
