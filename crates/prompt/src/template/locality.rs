//! Proves that a template prints each message by itself, so that a conversation's middle can be left
//! out without changing the text of the rest.
//!
//! A template is *local* if it has one loop over the messages, which carries nothing from one
//! message to the next, and if it looks only at the leading messages, at a message's two neighbours,
//! and at whether the message is the first, the last, or at an even place.
//!
//! The proof counts. Each mention of a list of messages, and of that loop's `loop`, must be one of
//! the uses that are known here to be harmless. So a template that does anything unforeseen is just
//! not local.

use std::collections::BTreeSet;
use std::ptr;

use minijinja::machinery::ast::{BinOpKind, CallArg, Expr, ForLoop, Stmt, UnaryOpKind};
use minijinja::machinery::{Span, Token};

use super::filters::GENERATORS;
use super::walk;

/// Filters that read a generator at once, and keep nothing of it.
const READERS: [&str; 4] = ["list", "join", "first", "sort"];

/// How many leading messages the template may read from anywhere, if it is local.
pub(super) fn leading_messages(root: &Stmt<'_>, tokens: &[(Token<'_>, Span)]) -> Option<usize> {
    let mut uses = Uses { lists: ["messages"].into(), leading: 1, ..Uses::default() };
    let statements = unconditional_or_branched(root);
    statements.iter().for_each(|statement| uses.note_copy(statement));
    let main = statements.iter().find_map(|statement| uses.note_loop(statement))?;
    for (statement, _) in walk::statements(root) {
        if let Stmt::IfCond(branch) = statement {
            uses.note_condition(&branch.expr);
        }
    }
    walk::expressions(root).into_iter().for_each(|expr| uses.note_read(expr));

    let of_main = own_expressions(main);
    let loop_mentions = of_main.iter().filter(|expr| variable(expr) == Some("loop")).count();
    let harmless_loop_uses = of_main.iter().filter(|expr| uses.note_position(expr, main)).count();
    let is_local = harmless_loop_uses == loop_mentions
        && uses.harmless == mentions(tokens, |name| uses.lists.contains(name))
        && !tokens.iter().any(|(token, _)| is_impure(token))
        && !carries_state(root, main)
        && !may_keep_generator(root, main);
    is_local.then(|| uses.dropped.saturating_add(uses.leading))
}

/// What a template does with its lists of messages.
#[derive(Default)]
struct Uses<'a> {
    /// `messages`, and the variables that are set to it or to the rest of it.
    lists: BTreeSet<&'a str>,
    /// How many mentions of those are known to be harmless.
    harmless: usize,
    /// The most messages that slices can have dropped from the front of a list.
    dropped: usize,
    /// The most messages that are read at the front of a list.
    leading: usize,
}

impl<'a> Uses<'a> {
    fn is_list(&self, expr: &Expr<'_>) -> bool {
        variable(expr).is_some_and(|name| self.lists.contains(name))
    }

    /// Whether `expr` is a list, or `list[1:]` with any number.
    fn note_rest(&mut self, expr: &Expr<'_>) -> bool {
        let dropped = match expr {
            Expr::Slice(slice) if slice.stop.is_none() && slice.step.is_none() => {
                slice.start.as_ref().and_then(number).filter(|_| self.is_list(&slice.expr))
            }
            _ => self.is_list(expr).then_some(0),
        };
        let Some(dropped) = dropped else { return false };
        self.dropped = self.dropped.saturating_add(dropped);
        self.harmless += 1;
        true
    }

    /// Notes `set rest = messages[1:]`.
    fn note_copy(&mut self, statement: &'a Stmt<'a>) {
        if let Stmt::Set(set) = statement
            && let Some(name) = variable(&set.target)
            && self.note_rest(&set.expr)
        {
            self.lists.insert(name);
            self.harmless += 1;
        }
    }

    /// The loop that `statement` is, if it takes each message of a list in turn.
    fn note_loop(&mut self, statement: &'a Stmt<'a>) -> Option<&'a ForLoop<'a>> {
        let Stmt::ForLoop(each) = statement else { return None };
        let is_plain = each.filter_expr.is_none() && !each.recursive;
        (is_plain && self.note_rest(&each.iter)).then_some(each)
    }

    /// Notes `expr`, of which only the truth or the type is asked.
    fn note_condition(&mut self, expr: &Expr<'_>) {
        self.harmless += usize::from(self.is_list(expr));
    }

    /// Notes `messages[0]`, and the ways to ask whether there are any messages.
    fn note_read(&mut self, expr: &Expr<'_>) {
        match expr {
            Expr::GetItem(item) if self.is_list(&item.expr) => {
                if let Some(place) = number(&item.subscript_expr) {
                    self.leading = self.leading.max(place.saturating_add(1));
                    self.harmless += 1;
                }
            }
            Expr::BinOp(and) if matches!(and.op, BinOpKind::ScAnd) => {
                self.note_condition(&and.left);
            }
            Expr::UnaryOp(not) if matches!(not.op, UnaryOpKind::Not) => {
                self.note_condition(&not.expr);
            }
            Expr::IfExpr(choice) => self.note_condition(&choice.test_expr),
            Expr::Test(test) if test.args.is_empty() => self.note_condition(&test.expr),
            _ => {
                if let Some(Expr::Filter(filter)) = compared_with_0_or_1(expr)
                    && let ("length", Some(list)) = (filter.name, &filter.expr)
                {
                    self.note_condition(list);
                }
            }
        }
    }

    /// Whether `expr` is a harmless use of the `loop` of `main`.
    fn note_position(&mut self, expr: &Expr<'_>, main: &ForLoop<'_>) -> bool {
        let is_index = |expr| matches!(member_of_loop(expr), Some("index" | "index0"));
        match expr {
            Expr::GetItem(item) if self.is_list(&item.expr) => {
                let is_neighbour = variable(&item.expr) == variable(&main.iter)
                    && is_index_of_neighbour(&item.subscript_expr);
                if is_neighbour {
                    // The one before the first is the last, so the first must keep both neighbours.
                    self.leading = self.leading.max(2);
                    self.harmless += 1;
                }
                is_neighbour
            }
            Expr::BinOp(rest) if matches!(rest.op, BinOpKind::Rem) => {
                is_index(&rest.left) && number(&rest.right) == Some(2)
            }
            _ => {
                matches!(member_of_loop(expr), Some("first" | "last" | "previtem" | "nextitem"))
                    || compared_with_0_or_1(expr).is_some_and(is_index)
            }
        }
    }
}

/// The statements that are in no loop, macro or block, in the order of the text.
fn unconditional_or_branched<'a>(root: &'a Stmt<'a>) -> Vec<&'a Stmt<'a>> {
    let (mut found, mut pending) = (Vec::new(), vec![root]);
    while let Some(statement) = pending.pop() {
        match statement {
            Stmt::Template(all) => pending.extend(all.children.iter().rev()),
            Stmt::IfCond(branch) => {
                pending.extend(branch.true_body.iter().chain(&branch.false_body).rev());
            }
            _ => found.push(statement),
        }
    }
    found
}

/// The expressions in which `loop` means `main`, and not a loop within it.
fn own_expressions<'a>(main: &'a ForLoop<'a>) -> Vec<&'a Expr<'a>> {
    let inner_loops = main.body.iter().flat_map(walk::statements).filter_map(|(inner, _)| {
        if let Stmt::ForLoop(inner) = inner { Some(&inner.body) } else { None }
    });
    let of_inner: BTreeSet<_> =
        inner_loops.flatten().flat_map(walk::expressions).map(ptr::from_ref).collect();
    let all = main.body.iter().flat_map(walk::expressions);
    all.filter(|&expr| !of_inner.contains(&ptr::from_ref(expr))).collect()
}

/// Whether one message's turn in `main` could leave something behind for a later one. Variables end
/// with each turn, but a namespace's members do not, and nor do those that a macro has captured.
fn carries_state<'a>(root: &'a Stmt<'a>, main: &'a ForLoop<'a>) -> bool {
    let everywhere = walk::statements(root);
    let in_macros = everywhere.iter().copied().filter(|(_, within)| within.is_some());
    let mut reachable = main.body.iter().flat_map(walk::statements).chain(in_macros);
    // The other checks do not look into these two.
    everywhere.iter().any(|(one, _)| matches!(one, Stmt::Do(_) | Stmt::AutoEscape(_)))
        || reachable.any(|(statement, _)| match statement {
            Stmt::Set(set) => variable(&set.target).is_none(),
            Stmt::SetBlock(set) => variable(&set.target).is_none(),
            Stmt::Break(_) | Stmt::Macro(_) | Stmt::CallBlock(_) => true,
            _ => false,
        })
}

/// Whether a generator that is made outside `main` may be left for it. One can be read only once, so
/// what a message gets of it would depend on all the messages before.
fn may_keep_generator<'a>(root: &'a Stmt<'a>, main: &'a ForLoop<'a>) -> bool {
    let is_generator =
        |expr: &&Expr<'_>| matches!(expr, Expr::Filter(one) if GENERATORS.contains(&one.name));
    let unread = |statement: &'a Stmt<'a>| {
        let expressions = walk::expressions(statement);
        let filtered = expressions.iter().filter_map(|expr| match expr {
            Expr::Filter(next) if is_generator(expr) || READERS.contains(&next.name) => {
                next.expr.as_ref()
            }
            _ => None,
        });
        let looped = walk::statements(statement).into_iter().filter_map(|(one, _)| {
            if let Stmt::ForLoop(each) = one { Some(&each.iter) } else { None }
        });
        expressions.iter().copied().filter(is_generator).count()
            - filtered.chain(looped).filter(is_generator).count()
    };
    unread(root) > main.body.iter().map(unread).sum()
        || walk::expressions(root).into_iter().any(maps_to_generators)
}

/// Whether `token` names something whose result its arguments do not decide: the date, or a loop's
/// memory of its last call.
fn is_impure(token: &Token<'_>) -> bool {
    matches!(token, Token::Ident("strftime_now" | "changed"))
}

/// Whether `expr` is a `map` that may make a generator of each item, by a filter's name.
fn maps_to_generators(expr: &Expr<'_>) -> bool {
    let Expr::Filter(map) = expr else { return false };
    map.name == "map"
        && match map.args.first() {
            Some(CallArg::Pos(Expr::Const(name))) => {
                name.value.as_str().is_none_or(|name| GENERATORS.contains(&name))
            }
            first => !matches!(first, Some(CallArg::Kwarg(..))),
        }
}

/// How often the text has a name that `is_wanted`, other than as a member.
fn mentions(tokens: &[(Token<'_>, Span)], is_wanted: impl Fn(&str) -> bool) -> usize {
    let is_mention = |pair: &&[(Token<'_>, Span)]| match (&pair[0].0, &pair[1].0) {
        (Token::Dot, _) => false,
        (_, token) => matches!(token, Token::Ident(name) if is_wanted(name)),
    };
    tokens.windows(2).filter(is_mention).count()
}

/// Whether `index` is `loop.index0`, one more or one less.
fn is_index_of_neighbour(index: &Expr<'_>) -> bool {
    match index {
        Expr::BinOp(step) if matches!(step.op, BinOpKind::Add | BinOpKind::Sub) => {
            member_of_loop(&step.left) == Some("index0") && number(&step.right) == Some(1)
        }
        _ => matches!(member_of_loop(index), Some("index" | "index0")),
    }
}

/// The `a` of `a == 0`, `a > 1` and the like.
fn compared_with_0_or_1<'a>(expr: &'a Expr<'a>) -> Option<&'a Expr<'a>> {
    use BinOpKind::{Eq, Gt, Gte, Lt, Lte, Ne};
    let Expr::BinOp(node) = expr else { return None };
    let is_comparison = matches!(node.op, Eq | Ne | Lt | Lte | Gt | Gte);
    (is_comparison && number(&node.right)? <= 1).then_some(&node.left)
}

fn member_of_loop<'a>(expr: &Expr<'a>) -> Option<&'a str> {
    let Expr::GetAttr(member) = expr else { return None };
    (variable(&member.expr) == Some("loop")).then_some(member.name)
}

fn variable<'a>(expr: &Expr<'a>) -> Option<&'a str> {
    if let Expr::Var(var) = expr { Some(var.id) } else { None }
}

fn number(expr: &Expr<'_>) -> Option<usize> {
    if let Expr::Const(constant) = expr { constant.value.as_usize() } else { None }
}

#[cfg(test)]
mod tests {
    use crate::template::Template;

    fn leading(before: &str, within: &str) -> Option<usize> {
        let text = format!("{before}{{% for m in messages %}}{within}{{% endfor %}}");
        Template::compile(&text).unwrap().leading_messages
    }

    #[test]
    fn the_leading_messages_are_all_that_an_index_can_reach() {
        assert_eq!(leading("", "{{ m }}"), Some(1));
        assert_eq!(leading("", "{{ messages[loop.index0 - 1] }}"), Some(2));
        assert_eq!(leading("{% set messages = messages[2:] %}", "{{ messages[3] }}"), Some(6));
        assert_eq!(leading("{% set all = tools | map('upper') | list %}", "{{ all }}"), Some(1));
        assert_eq!(leading("", "{% set own = m | items %}{{ own | list }}"), Some(1));
    }

    #[test]
    fn whatever_can_tell_that_messages_are_missing_is_not_local() {
        let counter = "{% set ns = namespace(n=0) %}";
        let next = format!("{counter}{{% macro next() %}}{{% set ns.n = 1 %}}{{% endmacro %}}");
        let caller = "{% macro run() %}{{ caller() }}{% endmacro %}";
        for (before, within) in [
            ("", "{{ loop.index }}"),
            ("", "{{ loop.index0 % 3 }}"),
            ("", "{{ loop.revindex < 9 }}"),
            ("", "{{ loop.index0 > 2 }}"),
            ("", "{{ loop.cycle('a', 'b', 'c') }}"),
            ("", "{{ messages[-1] }}"),
            ("", "{{ messages[loop.index0 - 2] }}"),
            ("", "{% for c in loop.index | string %}{% endfor %}"),
            ("", "{% if m.role == 'tool' %}{% break %}{% endif %}"),
            ("", "{{ strftime_now('%Y') }}"),
            ("", "{% if m.a %}{% set a = 1 %}{% endif %}{% macro f() %}{{ a }}{% endmacro %}"),
            ("{{ messages | length > 2 }}", ""),
            ("{% for m in messages %}{% endfor %}", ""),
            ("{% set messages = messages[::-1] %}", ""),
            ("{% set all = messages %}{% set n = all | length %}", "{{ n }}"),
            ("{% set rest = messages[3:] %}", "{{ rest[loop.index0] }}"),
            ("{% set once = tools | map('upper') %}", "{{ once | list }}"),
            ("{% set each = tools | map('items') | list %}", "{{ each[0] | list }}"),
            (counter, "{{ ns.saved_loop.changed(m) }}"),
            (counter, "{% set ns.n = 1 %}"),
            (counter, "{% set ns.n %}1{% endset %}"),
            (&next, "{{ next() }}"),
            (caller, "{% call(n=loop.index) run() %}{{ n }}{% endcall %}"),
        ] {
            assert_eq!(leading(before, within), None, "{before}{within}");
        }
    }
}
