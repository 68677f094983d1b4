//! Every node of a template's syntax tree, without recursion.

use minijinja::machinery::ast::{CallArg, Expr, Macro, Stmt};

/// Each statement in `root`, with the macro that it is in.
pub(super) fn statements<'a>(root: &'a Stmt<'a>) -> Vec<(&'a Stmt<'a>, Option<&'a Macro<'a>>)> {
    let (mut found, mut pending) = (Vec::new(), vec![(root, None)]);
    while let Some((statement, mut within)) = pending.pop() {
        found.push((statement, within));
        let (body, otherwise): (&[_], &[_]) = match statement {
            Stmt::Template(node) => (&node.children, &[]),
            Stmt::IfCond(node) => (&node.true_body, &node.false_body),
            Stmt::ForLoop(node) => (&node.body, &node.else_body),
            Stmt::WithBlock(node) => (&node.body, &[]),
            Stmt::SetBlock(node) => (&node.body, &[]),
            Stmt::FilterBlock(node) => (&node.body, &[]),
            Stmt::CallBlock(node) => (&node.macro_decl.body, &[]),
            Stmt::Macro(node) => {
                within = Some(&**node);
                (&node.body, &[])
            }
            _ => continue,
        };
        pending.extend(body.iter().chain(otherwise).map(|inner| (inner, within)));
    }
    found
}

/// Each expression that `root` evaluates, before those inside it. The `a.b` of a call `a.b()` is not
/// among them.
pub(super) fn expressions<'a>(root: &'a Stmt<'a>) -> Vec<&'a Expr<'a>> {
    let mut pending: Vec<&Expr<'_>> = Vec::new();
    for (statement, _) in statements(root) {
        match statement {
            Stmt::EmitExpr(node) => pending.push(&node.expr),
            Stmt::IfCond(node) => pending.push(&node.expr),
            Stmt::ForLoop(node) => pending.extend(node.filter_expr.iter().chain([&node.iter])),
            Stmt::WithBlock(node) => {
                pending.extend(node.assignments.iter().map(|(_, value)| value))
            }
            Stmt::Set(node) => pending.push(&node.expr),
            Stmt::SetBlock(node) => pending.extend(&node.filter),
            Stmt::FilterBlock(node) => pending.push(&node.filter),
            Stmt::CallBlock(node) => pending.extend(values(&node.call.args)),
            Stmt::Macro(node) => pending.extend(&node.defaults),
            _ => {}
        }
    }
    let mut found = Vec::new();
    while let Some(expr) = pending.pop() {
        found.push(expr);
        match expr {
            Expr::Var(_) | Expr::Const(_) => {}
            Expr::Call(node) => {
                pending.extend(values(&node.args));
                pending.push(match &node.expr {
                    Expr::GetAttr(method) => &method.expr,
                    function => function,
                });
            }
            Expr::Filter(node) => pending.extend(values(&node.args).chain(&node.expr)),
            Expr::Test(node) => pending.extend(values(&node.args).chain([&node.expr])),
            Expr::IfExpr(node) => {
                pending.extend(node.false_expr.iter().chain([&node.test_expr, &node.true_expr]));
            }
            Expr::BinOp(node) => pending.extend([&node.left, &node.right]),
            Expr::Compare(node) => {
                pending.extend(node.ops.iter().map(|step| &step.expr).chain([&node.expr]));
            }
            Expr::UnaryOp(node) => pending.push(&node.expr),
            Expr::Slice(node) => {
                pending.extend([&node.start, &node.stop, &node.step].into_iter().flatten());
                pending.push(&node.expr);
            }
            Expr::GetAttr(node) => pending.push(&node.expr),
            Expr::GetItem(node) => pending.extend([&node.expr, &node.subscript_expr]),
            Expr::List(node) => pending.extend(&node.items),
            Expr::Tuple(node) => pending.extend(&node.items),
            Expr::Map(node) => pending.extend(node.keys.iter().chain(&node.values)),
        }
    }
    found
}

fn values<'a>(args: &'a [CallArg<'a>]) -> impl Iterator<Item = &'a Expr<'a>> {
    args.iter().map(|arg| {
        let (CallArg::Pos(value)
        | CallArg::Kwarg(_, value)
        | CallArg::PosSplat(value)
        | CallArg::KwargSplat(value)) = arg;
        value
    })
}

/// The name of a variable, or of a member as in `ns.name`.
pub(super) fn name(expr: &Expr<'_>) -> Option<String> {
    match expr {
        Expr::Var(var) => Some(var.id.to_owned()),
        Expr::GetAttr(attr) => Some(format!("{}.{}", name(&attr.expr)?, attr.name)),
        _ => None,
    }
}
