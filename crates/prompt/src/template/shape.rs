//! What an engine concludes from reading a template: above all, whether it wants a message's
//! content as a string or as a list of parts.

use std::collections::BTreeSet;

use minijinja::machinery::ast::{Call, CallArg, Expr, ForLoop, Macro, Set, Stmt};
use minijinja::machinery::{Span, Token};

use super::walk::{self, name};

#[derive(Clone, Copy)]
pub(crate) struct Shape {
    /// vLLM passes parts if it can trace some loop back to the content of a message.
    pub(crate) parts_for_vllm: bool,
    /// SGLang goes by a few customary names.
    pub(crate) parts_for_sglang: bool,
    pub(crate) knows_developer: bool,
    pub(crate) reads_reasoning_content: bool,
    /// The variable that turns thinking on and off, known by the default that the template gives
    /// it.
    pub(crate) thinking_switch: Option<&'static str>,
}

impl Shape {
    pub(super) fn of(text: &str, root: &Stmt<'_>, tokens: &[(Token<'_>, Span)]) -> Self {
        let tokens: Vec<_> = tokens.iter().map(|(token, _)| token).collect();
        let outline = Outline::of(root);
        let customary = Names::from(["message", "msg", "m"].map(String::from));
        Self {
            parts_for_vllm: outline.loops_over_content(),
            parts_for_sglang: ["image", "audio", "video", "vision"]
                .iter()
                .any(|w| text.contains(w))
                || outline.loops.iter().any(|(each, _)| is_content_of(&each.iter, &customary)),
            knows_developer: text.contains("'developer'") || text.contains("\"developer\""),
            reads_reasoning_content: reads_member(&tokens, "reasoning_content"),
            thinking_switch: ["enable_thinking", "thinking"]
                .into_iter()
                .find(|name| has_default(&tokens, name)),
        }
    }
}

/// Whether the template has `.name`, `['name']` or `get('name')`.
fn reads_member(tokens: &[&Token<'_>], name: &str) -> bool {
    tokens.windows(2).any(|pair| match pair {
        [Token::Dot, Token::Ident(key)] => *key == name,
        [Token::BracketOpen | Token::ParenOpen, Token::Str(key)] => *key == name,
        _ => false,
    })
}

/// Whether the template asks if the variable `name` is defined, or filters it through `default`.
fn has_default(tokens: &[&Token<'_>], name: &str) -> bool {
    tokens.windows(4).any(|run| match run {
        [Token::Dot, ..] => false,
        [_, Token::Ident(variable), Token::Ident("is"), Token::Ident(test)] => {
            *variable == name && ["not", "defined", "undefined"].contains(test)
        }
        [_, Token::Ident(variable), Token::Pipe, Token::Ident("default" | "d")] => {
            *variable == name
        }
        _ => false,
    })
}

/// Variables, with a namespace's members as `ns.name`.
type Names = BTreeSet<String>;

/// The nodes that the engines look at.
#[derive(Default)]
struct Outline<'a> {
    /// Each with the macro that it is in.
    loops: Vec<(&'a ForLoop<'a>, Option<&'a Macro<'a>>)>,
    sets: Vec<&'a Set<'a>>,
    calls: Vec<&'a Call<'a>>,
}

impl<'a> Outline<'a> {
    fn of(root: &'a Stmt<'a>) -> Self {
        let mut outline = Self::default();
        for (statement, within) in walk::statements(root) {
            match statement {
                Stmt::ForLoop(node) => outline.loops.push((node, within)),
                Stmt::Set(node) => outline.sets.push(node),
                _ => {}
            }
        }
        for expr in walk::expressions(root) {
            if let Expr::Call(node) = expr {
                outline.calls.push(node);
            }
        }
        outline
    }

    fn loops_over_content(&self) -> bool {
        let lists = self.message_lists();
        let over_messages = self.loops.iter().filter(|(each, _)| is_one_of(&each.iter, &lists));
        let messages: Names = over_messages.filter_map(|(each, _)| name(&each.target)).collect();
        self.loops.iter().any(|(each, within)| match (&each.iter, within) {
            (iter, _) if is_content_of(iter, &messages) => true,
            (Expr::Var(var), Some(within)) => self.is_given_content(within, var.id, &messages),
            (Expr::Var(var), None) => var.id == "content",
            _ => false,
        })
    }

    /// `messages`, and every variable that is set from it or from a part of it.
    fn message_lists(&self) -> Names {
        let mut copies = Vec::new();
        for set in &self.sets {
            let Some(target) = name(&set.target) else { continue };
            match &set.expr {
                Expr::Call(call) if name(&call.expr).as_deref() == Some("namespace") => {
                    copies.extend(call.args.iter().filter_map(|arg| match arg {
                        CallArg::Kwarg(key, value) => {
                            Some((name(bare(value))?, format!("{target}.{key}")))
                        }
                        _ => None,
                    }));
                }
                value => copies.extend(name(bare(value)).map(|source| (source, target))),
            }
        }
        let mut lists = Names::new();
        let mut found = vec!["messages".to_owned()];
        while let Some(list) = found.pop() {
            found.extend(copies.extract_if(.., |copy| copy.0 == list).map(|copy| copy.1));
            lists.insert(list);
        }
        lists
    }

    /// Whether some call passes a message's content as the `parameter` of `callee`.
    fn is_given_content(&self, callee: &Macro<'_>, parameter: &str, messages: &Names) -> bool {
        let is_named = |expr: &Expr<'_>, wanted| matches!(expr, Expr::Var(var) if var.id == wanted);
        let Some(place) = callee.args.iter().position(|arg| is_named(arg, parameter)) else {
            return false;
        };
        let calls = self.calls.iter().filter(|call| is_named(&call.expr, callee.name));
        calls.flat_map(|call| call.args.iter().enumerate()).any(|(index, arg)| match arg {
            CallArg::Pos(value) => index == place && is_content_of(value, messages),
            CallArg::Kwarg(key, value) => *key == parameter && is_content_of(value, messages),
            _ => false,
        })
    }
}

/// `expr` without its filters, tests and slices.
fn bare<'a>(expr: &'a Expr<'a>) -> &'a Expr<'a> {
    match expr {
        Expr::Filter(filter) => filter.expr.as_ref().map_or(expr, bare),
        Expr::Test(test) => bare(&test.expr),
        Expr::Slice(slice) => bare(&slice.expr),
        _ => expr,
    }
}

fn is_one_of(expr: &Expr<'_>, names: &Names) -> bool {
    name(bare(expr)).is_some_and(|name| names.contains(&name))
}

fn is_content_of(expr: &Expr<'_>, messages: &Names) -> bool {
    let (owner, key) = match bare(expr) {
        Expr::GetAttr(attr) => (&attr.expr, Some(attr.name)),
        Expr::GetItem(item) => match &item.subscript_expr {
            Expr::Const(key) => (&item.expr, key.value.as_str()),
            _ => return false,
        },
        _ => return false,
    };
    key == Some("content") && name(owner).is_some_and(|name| messages.contains(&name))
}
