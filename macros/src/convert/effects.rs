//! What a piece of code assigns, binds and jumps out of.

use proc_macro2::TokenStream;
use syn::visit::{self, Visit};
use syn::{BinOp, Block, Expr, ExprWhile, Ident, Lifetime, Pat};

/// The whole variables on the left of an assignment.
pub fn targets(left: &Expr) -> Vec<Ident> {
    match left {
        Expr::Path(syntax) => syntax.path.get_ident().filter(|name| *name != "self").cloned().into_iter().collect(),
        Expr::Paren(syntax) => targets(&syntax.expr),
        Expr::Tuple(syn::ExprTuple { elems, .. }) | Expr::Array(syn::ExprArray { elems, .. }) => {
            elems.iter().flat_map(targets).collect()
        }
        _ => Vec::new(),
    }
}

pub fn bound_by(pattern: &Pat) -> Vec<Ident> {
    let mut effects = Effects::default();
    effects.visit_pat(pattern);
    effects.declared
}

/// What a block does to the code around it.
#[derive(Default)]
pub struct Effects {
    pub assigned: Vec<Ident>,
    pub leaves: bool,
    pub tries: bool,
    /// The variables of its own that are in scope, and its loops and labels around the present place.
    declared: Vec<Ident>,
    loops: usize,
    labels: Vec<Lifetime>,
}

impl Effects {
    pub fn of(expression: &Expr) -> Self {
        let mut effects = Self::default();
        effects.visit_expr(expression);
        effects
    }

    /// Those of what an `if` or a loop runs, which its own `break` leaves too.
    pub fn of_blocks(expression: &Expr) -> Self {
        let mut effects = Self::default();
        match expression {
            Expr::If(syntax) => {
                effects.visit_block(&syntax.then_branch);
                syntax.else_branch.iter().for_each(|(_, other)| effects.visit_expr(other));
            }
            Expr::While(syntax) => {
                effects.visit_expr(&syntax.cond);
                effects.visit_block(&syntax.body);
            }
            Expr::ForLoop(syntax) => {
                effects.visit_pat(&syntax.pat);
                effects.visit_block(&syntax.body);
            }
            Expr::Loop(syntax) => effects.visit_block(&syntax.body),
            _ => {}
        }
        effects
    }

    fn scoped(&mut self, label: Option<&syn::Label>, is_loop: bool, visit: impl FnOnce(&mut Self)) {
        let before = (self.declared.len(), self.loops, self.labels.len());
        self.loops += usize::from(is_loop);
        self.labels.extend(label.map(|label| label.name.clone()));
        visit(self);
        self.declared.truncate(before.0);
        self.loops = before.1;
        self.labels.truncate(before.2);
    }

    fn assign(&mut self, left: &Expr) {
        for name in targets(left) {
            if !self.declared.contains(&name) && !self.assigned.contains(&name) {
                self.assigned.push(name);
            }
        }
    }
}

impl Visit<'_> for Effects {
    fn visit_item(&mut self, _: &syn::Item) {}

    fn visit_pat_ident(&mut self, pattern: &syn::PatIdent) {
        self.declared.push(pattern.ident.clone());
        visit::visit_pat_ident(self, pattern);
    }

    // The value comes before the names that it binds.
    fn visit_local(&mut self, local: &syn::Local) {
        local.init.iter().for_each(|init| self.visit_local_init(init));
        self.visit_pat(&local.pat);
    }

    fn visit_block(&mut self, block: &Block) {
        self.scoped(None, false, |this| visit::visit_block(this, block));
    }

    fn visit_arm(&mut self, arm: &syn::Arm) {
        self.scoped(None, false, |this| visit::visit_arm(this, arm));
    }

    fn visit_expr(&mut self, expression: &Expr) {
        use BinOp::*;
        let inside = |this: &mut Self| visit::visit_expr(this, expression);
        match expression {
            Expr::Closure(_) => {
                let before = (self.leaves, self.tries);
                self.scoped(None, false, inside);
                (self.leaves, self.tries) = before;
                return;
            }
            Expr::ForLoop(syn::ExprForLoop { label, .. })
            | Expr::While(ExprWhile { label, .. })
            | Expr::Loop(syn::ExprLoop { label, .. }) => {
                return self.scoped(label.as_ref(), true, inside);
            }
            Expr::Block(syntax) => return self.scoped(syntax.label.as_ref(), false, inside),
            Expr::If(_) => return self.scoped(None, false, inside),
            Expr::Break(syn::ExprBreak { label, .. }) | Expr::Continue(syn::ExprContinue { label, .. }) => {
                self.leaves |= label.as_ref().map_or(self.loops == 0, |label| !self.labels.contains(label));
            }
            Expr::Return(_) | Expr::Await(_) => self.leaves = true,
            Expr::Try(_) => self.tries = true,
            Expr::Assign(syntax) => self.assign(&syntax.left),
            Expr::Binary(syntax) => {
                if let AddAssign(_) | SubAssign(_) | MulAssign(_) | DivAssign(_) | RemAssign(_) | BitXorAssign(_)
                | BitAndAssign(_) | BitOrAssign(_) | ShlAssign(_) | ShrAssign(_) = syntax.op
                {
                    self.assign(&syntax.left);
                }
            }
            _ => {}
        }
        inside(self);
    }

    fn visit_macro(&mut self, syntax: &syn::Macro) {
        fn holds(tokens: TokenStream, wanted: &dyn Fn(&str) -> bool) -> bool {
            tokens.into_iter().any(|token| match token {
                proc_macro2::TokenTree::Group(group) => holds(group.stream(), wanted),
                token => wanted(&token.to_string()),
            })
        }
        // Those of `anyhow` and its kin return. Inside a closure they would do the same, but only if its result fits.
        let returns = syntax.path.segments.last().is_some_and(|last| last.ident == "bail" || last.ident == "ensure");
        self.tries |= returns || holds(syntax.tokens.clone(), &|token| token == "?");
        self.leaves |= holds(syntax.tokens.clone(), &|token| ["return", "break", "continue"].contains(&token));
    }
}
