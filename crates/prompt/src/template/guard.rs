//! Rewrites a client's template so that its fuel truly bounds it.
//!
//! The template engine charges for instructions and bytes, but it lets values share parts, repeat
//! lazily and contain themselves, and then prints, compares and frees them for nothing. A few lines
//! could exhaust the memory or the stack. Here every value that a template builds passes through
//! `plain`, and every value that it works on through `weigh`.

use minijinja::machinery::ast::{
    BinOpKind, Call, CallArg, CompareOpKind, Expr, Filter, Macro, Stmt, UnaryOpKind,
};
use minijinja::value::{Tuple, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value};

use super::python::MAX_DEPTH;

/// Filters such as `map` and `select` use their arguments once for each item, and do not charge for
/// that. So an argument may weigh only this much: about a kilobyte, or a dozen values.
const MAX_ARGUMENT_FUEL: u64 = 16;
const FILTERS_OF_LARGE_ARGUMENTS: [&str; 4] = ["default", "d", "format", "replace"];

pub(super) fn install(environment: &mut Environment<'_>) {
    environment
        .add_filter("weigh", |state: &State, value: Value| weigh(state, &value, 0).map(|()| value));
    environment.add_filter("plain", |state: &State, value: &Value| {
        weigh(state, value, 0).and_then(|()| plain(value))
    });
    environment.add_filter("small", |state: &State, value: Value| {
        let consumed = || state.fuel_levels().map_or(0, |(consumed, _)| consumed);
        let before = consumed();
        weigh(state, &value, 0)?;
        let is_small = consumed() - before <= MAX_ARGUMENT_FUEL;
        is_small.then_some(value).ok_or(Error::from(ErrorKind::OutOfFuel))
    });
    // The engine charges for a string that enters any filter, and this one does no more.
    environment.add_filter("touch", |value: Value| value);
}

/// Charges for all of `value`, counting a shared part each time that it appears.
fn weigh(state: &State, value: &Value, depth: usize) -> Result<(), Error> {
    if depth > MAX_DEPTH {
        return Err(Error::new(ErrorKind::InvalidOperation, "a value is nested too deeply"));
    }
    match value.kind() {
        ValueKind::Map => {
            state.consume_fuel(4)?;
            crate::json::members(value).try_for_each(|(key, member)| {
                weigh(state, &key, depth + 1).and_then(|()| weigh(state, &member, depth + 1))
            })
        }
        ValueKind::Seq | ValueKind::Iterable => {
            state.consume_fuel(2)?;
            value.try_iter()?.try_for_each(|item| weigh(state, &item, depth + 1))
        }
        _ => state.consume_fuel(1 + value.as_str().map_or(0, str::len) as u64 / 64),
    }
}

/// A copy that is neither lazy nor mutable, and so holds no more than it shows.
fn plain(value: &Value) -> Result<Value, Error> {
    match value.kind() {
        ValueKind::Map => {
            let members = crate::json::members(value).map(|(k, v)| Ok((plain(&k)?, plain(&v)?)));
            members.collect::<Result<Vec<_>, Error>>().map(Value::from_pairs)
        }
        ValueKind::Seq | ValueKind::Iterable => {
            let items =
                value.try_iter()?.map(|item| plain(&item)).collect::<Result<Vec<_>, _>>()?;
            Ok(if value.is_tuple() { Tuple::from(items).into() } else { items.into() })
        }
        ValueKind::Plain => Err(Error::new(ErrorKind::InvalidOperation, "a function is no value")),
        _ => Ok(value.clone()),
    }
}

/// The text of a template that does what `statement` does, under guard.
pub(super) fn rewrite(statement: &Stmt<'_>) -> String {
    let block = |name: &str, head: String, body: String| {
        format!("{{% {name} {head} %}}{body}{{% end{name} %}}")
    };
    let either = |body, otherwise: &[_]| match otherwise {
        [] => all(body),
        _ => format!("{}{{% else %}}{}", all(body), all(otherwise)),
    };
    match statement {
        Stmt::Template(node) => all(&node.children),
        Stmt::EmitRaw(node) => format!("{{{{ {} }}}}", constant(&node.raw.into())),
        Stmt::EmitExpr(node) => format!("{{{{ {} }}}}", expression(&node.expr)),
        Stmt::IfCond(node) => {
            block("if", expression(&node.expr), either(&node.true_body, &node.false_body))
        }
        Stmt::ForLoop(node) => {
            let mut head = format!("{} in {}", target(&node.target), touched(&node.iter));
            head.extend(node.filter_expr.iter().map(|test| format!(" if {}", expression(test))));
            head += if node.recursive { " recursive" } else { "" };
            block("for", head, either(&node.body, &node.else_body))
        }
        Stmt::WithBlock(node) => {
            let head = list(&node.assignments, |(name, value)| assignment(name, value));
            block("with", head, all(&node.body))
        }
        Stmt::Set(node) => format!("{{% set {} %}}", assignment(&node.target, &node.expr)),
        Stmt::SetBlock(node) => {
            let filters = node.filter.as_ref().map(|filter| format!("|{}", pipeline(filter)));
            block("set", target(&node.target) + &filters.unwrap_or_default(), all(&node.body))
        }
        Stmt::FilterBlock(node) => block("filter", pipeline(&node.filter), all(&node.body)),
        Stmt::Macro(node) => {
            block("macro", format!("{}({})", node.name, parameters(node)), all(&node.body))
        }
        Stmt::CallBlock(node) => {
            let head = format!("({}) {}", parameters(&node.macro_decl), call(&node.call));
            block("call", head, all(&node.macro_decl.body))
        }
        Stmt::Break(_) => "{% break %}".into(),
        Stmt::Continue(_) => "{% continue %}".into(),
        // `transformers` has no `do` or `include`, and no chat template escapes HTML.
        _ => "{% unsupported_statement %}".into(),
    }
}

fn all(statements: &[Stmt<'_>]) -> String {
    statements.iter().map(rewrite).collect()
}

fn list<T>(items: impl IntoIterator<Item = T>, write: impl FnMut(T) -> String) -> String {
    items.into_iter().map(write).collect::<Vec<_>>().join(", ")
}

fn target(expr: &Expr<'_>) -> String {
    match expr {
        Expr::List(node) => format!("({},)", list(&node.items, target)),
        Expr::Tuple(node) => format!("({},)", list(&node.items, target)),
        Expr::GetAttr(node) => format!("{}.{}", target(&node.expr), node.name),
        _ => expression(expr),
    }
}

/// A namespace is the one thing that can change, so only copies go into it.
fn assignment(name: &Expr<'_>, value: &Expr<'_>) -> String {
    let guard = if matches!(name, Expr::Var(_)) { "" } else { "|plain" };
    format!("{} = {}{guard}", target(name), expression(value))
}

fn parameters(node: &Macro<'_>) -> String {
    let required = node.args.len().saturating_sub(node.defaults.len());
    list(node.args.iter().enumerate(), |(place, name)| match place.checked_sub(required) {
        Some(place) => format!("{}={}", target(name), expression(&node.defaults[place])),
        None => target(name),
    })
}

fn arguments(args: &[CallArg<'_>], value: fn(&Expr<'_>) -> String) -> String {
    list(args, |arg| match arg {
        CallArg::Pos(expr) => value(expr),
        CallArg::Kwarg(name, expr) => format!("{name}={}", value(expr)),
        CallArg::PosSplat(expr) => format!("*{}", value(expr)),
        CallArg::KwargSplat(expr) => format!("**{}", value(expr)),
    })
}

fn call(node: &Call<'_>) -> String {
    let callee = match &node.expr {
        Expr::GetAttr(method) => format!("{}.{}", weighed(&method.expr), method.name),
        function => expression(function),
    };
    format!("{callee}({})", arguments(&node.args, weighed))
}

fn filter(node: &Filter<'_>) -> String {
    let small = |expr: &Expr<'_>| format!("({}|small)", expression(expr));
    let guard = if FILTERS_OF_LARGE_ARGUMENTS.contains(&node.name) { weighed } else { small };
    format!("{}({})|plain", node.name, arguments(&node.args, guard))
}

/// The filters of a block, which have no expression before them.
fn pipeline(expr: &Expr<'_>) -> String {
    let Expr::Filter(node) = expr else { return String::new() };
    node.expr.as_ref().map(|before| pipeline(before) + "|").unwrap_or_default() + &filter(node)
}

fn weighed(expr: &Expr<'_>) -> String {
    match expr {
        Expr::Filter(_) | Expr::Slice(_) | Expr::List(_) | Expr::Map(_) => expression(expr),
        Expr::BinOp(node) if !matches!(node.op, BinOpKind::ScAnd | BinOpKind::ScOr) => {
            expression(expr)
        }
        _ => format!("({}|weigh)", expression(expr)),
    }
}

/// For work that takes long only on a string.
fn touched(expr: &Expr<'_>) -> String {
    format!("({}|touch)", expression(expr))
}

fn constant(value: &Value) -> String {
    match value.as_str() {
        Some(text) => serde_json::Value::from(text).to_string(),
        None => format!("({value:?})"),
    }
}

/// Text that binds as tightly as a name, so that it needs no brackets wherever it goes.
fn expression(expr: &Expr<'_>) -> String {
    let optional = |expr: &Option<Expr<'_>>| expr.as_ref().map(expression).unwrap_or_default();
    match expr {
        Expr::Var(node) => node.id.to_owned(),
        Expr::Const(node) => constant(&node.value),
        Expr::GetAttr(node) => format!("{}.{}", expression(&node.expr), node.name),
        Expr::GetItem(node) => {
            format!("{}[{}]", touched(&node.expr), weighed(&node.subscript_expr))
        }
        Expr::Slice(node) => {
            let bounds = [&node.start, &node.stop, &node.step].map(optional).join(":");
            format!("({}[{bounds}]|plain)", touched(&node.expr))
        }
        Expr::UnaryOp(node) => match node.op {
            UnaryOpKind::Not => format!("(not {})", expression(&node.expr)),
            UnaryOpKind::Neg => format!("(-{})", expression(&node.expr)),
        },
        Expr::BinOp(node) => match operator(&node.op) {
            op @ ("and" | "or") => {
                format!("({} {op} {})", expression(&node.left), expression(&node.right))
            }
            op => format!("(({} {op} {})|plain)", weighed(&node.left), weighed(&node.right)),
        },
        Expr::Compare(node) => {
            let steps =
                node.ops.iter().map(|step| [comparison(&step.op).into(), weighed(&step.expr)]);
            format!("({} {})", weighed(&node.expr), steps.flatten().collect::<Vec<_>>().join(" "))
        }
        Expr::IfExpr(node) => {
            let otherwise =
                node.false_expr.as_ref().map(|expr| format!(" else {}", expression(expr)));
            let (value, test) = (expression(&node.true_expr), expression(&node.test_expr));
            format!("({value} if {test}{})", otherwise.unwrap_or_default())
        }
        Expr::Filter(node) => {
            let input = if node.name == "length" { expression } else { weighed };
            format!("({}|{})", node.expr.as_ref().map(input).unwrap_or_default(), filter(node))
        }
        Expr::Test(node) => {
            let input = if node.args.is_empty() { touched } else { weighed };
            format!("({} is {}({}))", input(&node.expr), node.name, arguments(&node.args, weighed))
        }
        Expr::Call(node) => match &node.expr {
            Expr::Var(callee) if callee.id == "namespace" => {
                let copy = |expr: &Expr<'_>| format!("({}|plain)", expression(expr));
                format!("namespace({})", arguments(&node.args, copy))
            }
            _ => format!("({}|plain)", call(node)),
        },
        Expr::List(node) => format!("([{}]|plain)", list(&node.items, expression)),
        Expr::Tuple(node) => {
            let items: String = node.items.iter().map(|item| expression(item) + ",").collect();
            format!("(({items})|plain)")
        }
        Expr::Map(node) => {
            let member = |(key, value)| format!("{}: {}", weighed(key), expression(value));
            format!("({{{}}}|plain)", list(node.keys.iter().zip(&node.values), member))
        }
    }
}

fn operator(kind: &BinOpKind) -> &'static str {
    match kind {
        BinOpKind::Eq => "==",
        BinOpKind::Ne => "!=",
        BinOpKind::Lt => "<",
        BinOpKind::Lte => "<=",
        BinOpKind::Gt => ">",
        BinOpKind::Gte => ">=",
        BinOpKind::In => "in",
        BinOpKind::ScAnd => "and",
        BinOpKind::ScOr => "or",
        BinOpKind::Add => "+",
        BinOpKind::Sub => "-",
        BinOpKind::Mul => "*",
        BinOpKind::Div => "/",
        BinOpKind::FloorDiv => "//",
        BinOpKind::Rem => "%",
        BinOpKind::Pow => "**",
        BinOpKind::Concat => "~",
    }
}

fn comparison(kind: &CompareOpKind) -> &'static str {
    match kind {
        CompareOpKind::Eq => "==",
        CompareOpKind::Ne => "!=",
        CompareOpKind::Lt => "<",
        CompareOpKind::Lte => "<=",
        CompareOpKind::Gt => ">",
        CompareOpKind::Gte => ">=",
        CompareOpKind::In => "in",
        CompareOpKind::NotIn => "not in",
    }
}
