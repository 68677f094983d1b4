//! Rewrites the operators that mean something else in MiniJinja than in Jinja2.
//!
//! Filters and methods can be replaced, but operators cannot, so each such operator becomes a call
//! of one of those in `operators`. No edit adds a line, so errors keep their line numbers.

use std::collections::BTreeSet;
use std::mem::discriminant;
use std::ops::Range;

use minijinja::machinery::ast::{BinOp, BinOpKind, Expr, ForLoop, Stmt, UnaryOpKind};
use minijinja::machinery::{Span, Token};

use super::operators::{ADD, ATTRIBUTE, CONCAT, DICT_METHODS, ITEM, ITERABLE, SLICED, SUMMAND};
use super::walk::{self, name};

/// `text` with its edits. `root` and `tokens` must come from that text.
pub(super) fn rewrite(text: &str, root: &Stmt<'_>, tokens: &[(Token<'_>, Span)]) -> String {
    let mut editor = Editor { tokens, edits: Vec::new() };
    let (statements, expressions) = (walk::statements(root), walk::expressions(root));
    let namespaces: BTreeSet<_> =
        statements.iter().filter_map(|(statement, _)| namespace_set_by(statement)).collect();
    let is_namespace = |expr| name(expr).is_some_and(|name| namespaces.contains(&name));
    // Only marked text changes what `+` does, and most templates have none.
    let has_markup = expressions.iter().any(|expr| {
        matches!(expr, Expr::Filter(filter) if ["safe", "escape", "e"].contains(&filter.name))
    });

    // Inner expressions come first, so that an edit at the end of one lies inside the outer one's.
    for expr in expressions.iter().rev() {
        match expr {
            Expr::BinOp(node) => match node.op {
                BinOpKind::Concat => editor.operator(node, node.span(), CONCAT),
                BinOpKind::Add if has_markup => editor.operator(node, node.span(), ADD),
                _ => {}
            },
            Expr::Slice(node) => editor.insert(node.span().end_offset, format!(".{SLICED}()")),
            Expr::GetAttr(node) if !is_namespace(&node.expr) => {
                editor.lookup(node.span(), node.name, ATTRIBUTE);
            }
            Expr::GetItem(node) if !is_namespace(&node.expr) => {
                if let Expr::Const(key) = &node.subscript_expr {
                    editor.lookup(node.span(), key.value.as_str().unwrap_or_default(), ITEM);
                }
            }
            _ => {}
        }
    }
    for (statement, _) in statements {
        match statement {
            Stmt::ForLoop(node) => {
                editor.iterable(node.span());
                editor.early_exit(node);
            }
            Stmt::EmitExpr(node) if !has_markup => editor.print_in_parts(&node.expr, node.span()),
            _ => {}
        }
    }
    editor.apply(text)
}

fn namespace_set_by(statement: &Stmt<'_>) -> Option<String> {
    let Stmt::Set(set) = statement else { return None };
    let Expr::Call(call) = &set.expr else { return None };
    if name(&call.expr)? == "namespace" { name(&set.target) } else { None }
}

struct Editor<'a, 'source> {
    tokens: &'a [(Token<'source>, Span)],
    /// Bytes to replace. Insertions at one place keep this order.
    edits: Vec<(Range<u32>, String)>,
}

impl<'a, 'source> Editor<'a, 'source> {
    fn insert(&mut self, offset: u32, text: impl Into<String>) {
        self.edits.push((offset..offset, text.into()));
    }

    fn tokens_before(&self, end: u32) -> &'a [(Token<'source>, Span)] {
        &self.tokens[..self.tokens.partition_point(|(_, span)| span.end_offset <= end)]
    }

    fn tokens_from(&self, start: u32) -> &'a [(Token<'source>, Span)] {
        &self.tokens[self.tokens.partition_point(|(_, span)| span.start_offset < start)..]
    }

    /// `a ~ b` becomes `(a)|filter(b)`. A chain needs no more brackets, and so gets no deeper.
    fn operator(&mut self, node: &BinOp<'_>, span: Span, filter: &str) {
        let is_operator = |token: &Token<'_>| {
            matches!(
                (token, &node.op),
                (Token::Tilde, BinOpKind::Concat) | (Token::Plus, BinOpKind::Add)
            )
        };
        let backwards = self.tokens_before(span.end_offset).iter().rev();
        let Some((_, at)) = outside_brackets(backwards).find(|(token, _)| is_operator(token))
        else {
            return;
        };
        let is_chain = match &node.left {
            Expr::BinOp(left) => discriminant(&left.op) == discriminant(&node.op),
            _ => false,
        };
        let (open, close) = if is_chain { ("", "") } else { ("(", ")") };
        self.insert(span.start_offset, open);
        self.edits.push((at.start_offset..at.end_offset, format!("{close}|{filter}(")));
        self.insert(span.end_offset, ")");
    }

    /// `a.items` and `a['items']` become `a.method('items')`, if a dict has a method of that name.
    fn lookup(&mut self, span: Span, key: &str, method: &str) {
        if !DICT_METHODS.contains(&key) {
            return;
        }
        if let [.., (Token::Dot, first), (Token::Ident(_), last)]
        | [.., (Token::BracketOpen, first), (Token::Str(_), _), (Token::BracketClose, last)] =
            self.tokens_before(span.end_offset)
        {
            self.edits.push((first.start_offset..last.end_offset, format!(".{method}('{key}')")));
        }
    }

    /// `for a in b` becomes `for a in (b)|filter`.
    fn iterable(&mut self, span: Span) {
        let mut head = outside_brackets(self.tokens_from(span.start_offset).iter());
        let keyword = head.find(|(token, _)| matches!(token, Token::Ident("in")));
        let mut follows_dot = false;
        let end = head.find(|(token, _)| {
            let is_keyword = !follows_dot && matches!(token, Token::Ident("if" | "recursive"));
            follows_dot = matches!(token, Token::Dot);
            is_keyword || matches!(token, Token::BlockEnd)
        });
        if let (Some((_, keyword)), Some((_, end))) = (keyword, end) {
            self.insert(keyword.end_offset, " (");
            self.insert(end.start_offset, format!(")|{ITERABLE} "));
        }
    }

    /// Templates written without `break` end a search by setting a flag, and then pass idly over
    /// all other messages, which takes quadratic time. A loop whose whole body is skipped under a
    /// flag can never clear that flag again, so it may as well stop there.
    fn early_exit(&mut self, node: &ForLoop<'_>) {
        let [Stmt::IfCond(branch)] = node.body.as_slice() else { return };
        let (flag, negation) = match &branch.expr {
            Expr::UnaryOp(not) if matches!(not.op, UnaryOpKind::Not) => (&not.expr, "not "),
            flag => (flag, ""),
        };
        let (Expr::GetAttr(member), Expr::Var(target)) = (flag, &node.target) else { return };
        let Expr::Var(owner) = &member.expr else { return };
        if owner.id == target.id || owner.id == "loop" || !node.else_body.is_empty() {
            return;
        }
        let condition = format!("{negation}{}.{}", owner.id, member.name);
        let idle = match (branch.true_body.as_slice(), branch.false_body.as_slice()) {
            ([], _) => condition,
            (_, []) => format!("not ({condition})"),
            _ => return,
        };
        if let [(Token::Ident("if"), keyword), ..] = self.tokens_from(branch.span().start_offset) {
            self.insert(
                keyword.start_offset,
                format!("if {idle} %}}{{% break %}}{{% endif %}}{{% "),
            );
        }
    }

    /// `{{ 'a' + b + c }}` becomes `{{ 'a' }}{{ b|filter }}{{ c|filter }}`, as each `+` would copy all
    /// the text before it. A sum with a literal text in it can only be one of texts, or else fail.
    fn print_in_parts(&mut self, mut sum: &Expr<'_>, tag: Span) {
        let is_text =
            |expr: &Expr<'_>| matches!(expr, Expr::Const(c) if c.value.as_str().is_some());
        let mut terms = Vec::new();
        while let Expr::BinOp(node) = sum
            && matches!(node.op, BinOpKind::Add)
        {
            terms.push(&node.right);
            sum = &node.left;
        }
        terms.push(sum);
        // Any other operator could bind less tightly than a filter does.
        let is_simple =
            |term: &&Expr<'_>| !matches!(term, Expr::BinOp(_) | Expr::UnaryOp(_) | Expr::Test(_));
        let tokens = self.tokens_from(tag.start_offset).iter();
        let tokens =
            Vec::from_iter(tokens.take_while(|(token, _)| !matches!(token, Token::VariableEnd)));
        let pluses = outside_brackets(tokens.iter().copied())
            .filter(|(token, _)| matches!(token, Token::Plus));
        let pluses = Vec::from_iter(pluses.map(|(_, span)| span.start_offset..span.end_offset));
        let Some((_, last)) = tokens.last() else { return };
        // Brackets around a part of the sum hide some of its signs.
        if pluses.len() + 1 != terms.len()
            || !terms.iter().all(is_simple)
            || !terms.iter().any(|term| is_text(term))
        {
            return;
        }
        let ends = pluses
            .into_iter()
            .map(|plus| (plus, " }}{{ "))
            .chain([(last.end_offset..last.end_offset, "")]);
        for (term, (place, next)) in terms.into_iter().rev().zip(ends) {
            let check = if is_text(term) { String::new() } else { format!("|{SUMMAND}") };
            self.edits.push((place, check + next));
        }
    }

    fn apply(mut self, text: &str) -> String {
        self.edits.sort_by_key(|(range, _)| (range.start, range.end));
        let (mut edited, mut copied) = (String::with_capacity(text.len()), 0);
        for (range, replacement) in &self.edits {
            edited.extend([&text[copied..range.start as usize], replacement]);
            copied = range.end as usize;
        }
        edited + &text[copied..]
    }
}

/// The tokens that no bracket among `tokens` encloses, in either direction.
fn outside_brackets<'a, 'source: 'a>(
    tokens: impl Iterator<Item = &'a (Token<'source>, Span)>,
) -> impl Iterator<Item = &'a (Token<'source>, Span)> {
    let mut depth = 0_i32;
    tokens.filter(move |(token, _)| {
        match token {
            Token::ParenOpen | Token::BracketOpen | Token::BraceOpen => depth += 1,
            Token::ParenClose | Token::BracketClose | Token::BraceClose => depth -= 1,
            _ => {}
        }
        depth == 0
    })
}
