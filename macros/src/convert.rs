//! `capture = ast`: rewrites each `if` and `while` whose condition may be a tensor. A macro cannot see types, so the
//! block becomes a closure that takes the variables it assigns and gives them back, and a trait chooses what runs it.

use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;
use syn::visit::{self, Visit};
use syn::visit_mut::{self, VisitMut};
use syn::{BinOp, Block, Expr, ExprIf, ExprWhile, Ident, Lifetime, Pat, Type, UnOp, parse_quote};

pub fn convert(block: &mut Block, result: &Type) {
    let is_result =
        matches!(result, Type::Path(own) if own.path.segments.last().is_some_and(|last| last.ident == "Result"));
    let error = is_result.then(|| quote!(<#result as ::sporecast::jit::Return>::Error));
    Converter { error, unset: Vec::new() }.visit_block_mut(block);
}

struct Converter {
    /// The type that `?` gives here, if it is known.
    error: Option<TokenStream>,
    /// The variables that have been declared without a value, and not yet given one.
    unset: Vec<Ident>,
}

/// Whether the syntax alone shows that Rust itself must decide.
fn is_plain(condition: &Expr) -> bool {
    use BinOp::*;
    match condition {
        Expr::Binary(own) => matches!(own.op, And(_) | Or(_) | Eq(_) | Ne(_) | Lt(_) | Le(_) | Gt(_) | Ge(_)),
        Expr::Unary(own) => matches!(own.op, UnOp::Not(_)) && is_plain(&own.expr),
        Expr::Paren(own) => is_plain(&own.expr),
        other => matches!(other, Expr::Let(_) | Expr::Lit(_)),
    }
}

fn plain(condition: &Expr) -> Expr {
    syn::parse_quote_spanned!(condition.span()=> ::sporecast::jit::convert::Plain::get(#condition))
}

impl VisitMut for Converter {
    fn visit_item_mut(&mut self, _: &mut syn::Item) {}

    fn visit_expr_const_mut(&mut self, _: &mut syn::ExprConst) {}

    fn visit_expr_closure_mut(&mut self, closure: &mut syn::ExprClosure) {
        let outer = self.error.take();
        visit_mut::visit_expr_closure_mut(self, closure);
        self.error = outer;
    }

    fn visit_local_mut(&mut self, local: &mut syn::Local) {
        visit_mut::visit_local_mut(self, local);
        let names = bound_by(&local.pat);
        self.unset.retain(|name| !names.contains(name));
        self.unset.extend(names.into_iter().filter(|_| local.init.is_none()));
    }

    fn visit_expr_if_mut(&mut self, own: &mut ExprIf) {
        self.visit_expr_mut(&mut own.cond);
        let before = self.unset.clone();
        self.visit_block_mut(&mut own.then_branch);
        if let Some((_, other)) = &mut own.else_branch {
            self.unset = before;
            self.visit_expr_mut(other);
            // Only a block or another `if` may follow `else`.
            if !matches!(**other, Expr::Block(_) | Expr::If(_)) {
                **other = parse_quote!({ #other });
            }
        }
    }

    fn visit_expr_mut(&mut self, expression: &mut Expr) {
        let (Expr::If(ExprIf { cond, .. }) | Expr::While(ExprWhile { cond, .. })) = &*expression else {
            visit_mut::visit_expr_mut(self, expression);
            if let Expr::Assign(own) = expression {
                self.unset.retain(|name| !targets(&own.left).contains(name));
            }
            return;
        };
        let (is_plain, unset) = (is_plain(cond), self.unset.clone());
        let mut effects = Effects::default();
        match &*expression {
            Expr::If(own) => {
                effects.visit_block(&own.then_branch);
                own.else_branch.iter().for_each(|(_, other)| effects.visit_expr(other));
            }
            // Its own `break` leaves the block too.
            Expr::While(own) => {
                effects.visit_expr(&own.cond);
                effects.visit_block(&own.body);
            }
            _ => {}
        }
        visit_mut::visit_expr_mut(self, expression);
        match expression {
            _ if is_plain => {}
            Expr::If(ExprIf { cond, .. }) | Expr::While(ExprWhile { cond, .. })
                if effects.leaves || effects.tries && self.error.is_none() =>
            {
                **cond = plain(cond);
            }
            Expr::If(own) => *expression = self.branch(own, &effects.assigned, &unset),
            Expr::While(own) => {
                effects.assigned.retain(|name| !unset.contains(name));
                *expression = self.repeat(own, &effects.assigned);
            }
            _ => {}
        }
    }
}

impl Converter {
    fn branch(&self, own: &ExprIf, assigned: &[Ident], unset: &[Ident]) -> Expr {
        let (condition, span) = (&own.cond, own.if_token.span);
        let native = ExprIf { attrs: Vec::new(), cond: parse_quote!(__taken), ..own.clone() };
        let take =
            |name: &Ident| if unset.contains(name) { quote!(let mut #name;) } else { quote!(let mut #name = #name;) };
        let (taken, given) = (assigned.iter().map(take), state(assigned));
        let (result, question) = match &self.error {
            Some(error) => (quote!(::core::result::Result::<_, #error>::Ok((__value, #given))), quote!(?)),
            None => (quote!((__value, #given)), quote!()),
        };
        let block = quote!(|__taken: bool| { #(#taken)* let __value = #native; #result });
        let call = quote_spanned!(span=> ::sporecast::jit::convert::Branch::branch(__condition, __block));
        let (condition, block) = (quote!(let __condition = #condition;), quote!(let __block = #block;));
        parse_quote!({
            #condition
            #[allow(unused_mut, unused_assignments, unreachable_code, clippy::all)]
            #block
            #[allow(clippy::all)]
            let (__value, __state) = #call #question;
            #[allow(unused_assignments, clippy::all)]
            { #given = __state; }
            __value
        })
    }

    fn repeat(&self, own: &ExprWhile, assigned: &[Ident]) -> Expr {
        let (condition, body, given) = (&own.cond, &own.body, state(assigned));
        let taken = assigned.iter().rev().fold(quote!(()), |rest, name| quote!((mut #name, #rest)));
        let (error, question) = match &self.error {
            Some(error) => (error.clone(), quote!(?)),
            None => (quote!(::sporecast::jit::convert::Never), quote!(.unwrap_or_else(|never| match never {}))),
        };
        let call =
            quote_spanned!(own.while_token.span=> ::sporecast::jit::convert::Repeat::repeat(__first, __state, __block));
        parse_quote!({
            let __first = #condition;
            let __state = #given;
            #[allow(unused_mut, unused_assignments, unreachable_code, clippy::all)]
            let __block = ::sporecast::jit::convert::step(&__state, |#taken| {
                #body
                ::core::result::Result::<_, #error>::Ok((#condition, #given))
            });
            #[allow(unused_assignments, clippy::all)]
            { #given = #call #question; }
        })
    }
}

/// Nested pairs, so that there is no limit to their number.
fn state(names: &[Ident]) -> TokenStream {
    names.iter().rev().fold(quote!(()), |rest, name| quote!((#name, #rest)))
}

/// The whole variables on the left of an assignment.
fn targets(left: &Expr) -> Vec<Ident> {
    match left {
        Expr::Path(own) => own.path.get_ident().filter(|name| *name != "self").cloned().into_iter().collect(),
        Expr::Paren(own) => targets(&own.expr),
        Expr::Tuple(syn::ExprTuple { elems, .. }) | Expr::Array(syn::ExprArray { elems, .. }) => {
            elems.iter().flat_map(targets).collect()
        }
        _ => Vec::new(),
    }
}

fn bound_by(pattern: &Pat) -> Vec<Ident> {
    let mut effects = Effects::default();
    effects.visit_pat(pattern);
    effects.own
}

/// What a block does to the code around it.
#[derive(Default)]
struct Effects {
    assigned: Vec<Ident>,
    leaves: bool,
    tries: bool,
    /// The variables of its own that are in scope, and its loops and labels around the present place.
    own: Vec<Ident>,
    loops: usize,
    labels: Vec<Lifetime>,
}

impl Effects {
    fn scoped(&mut self, label: Option<&syn::Label>, is_loop: bool, visit: impl FnOnce(&mut Self)) {
        let before = (self.own.len(), self.loops, self.labels.len());
        self.loops += usize::from(is_loop);
        self.labels.extend(label.map(|label| label.name.clone()));
        visit(self);
        self.own.truncate(before.0);
        self.loops = before.1;
        self.labels.truncate(before.2);
    }

    fn assign(&mut self, left: &Expr) {
        for name in targets(left) {
            if !self.own.contains(&name) && !self.assigned.contains(&name) {
                self.assigned.push(name);
            }
        }
    }
}

impl Visit<'_> for Effects {
    fn visit_item(&mut self, _: &syn::Item) {}

    fn visit_pat_ident(&mut self, pattern: &syn::PatIdent) {
        self.own.push(pattern.ident.clone());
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
            Expr::Block(own) => return self.scoped(own.label.as_ref(), false, inside),
            Expr::If(_) => return self.scoped(None, false, inside),
            Expr::Break(syn::ExprBreak { label, .. }) | Expr::Continue(syn::ExprContinue { label, .. }) => {
                self.leaves |= label.as_ref().map_or(self.loops == 0, |label| !self.labels.contains(label));
            }
            Expr::Return(_) | Expr::Await(_) => self.leaves = true,
            Expr::Try(_) => self.tries = true,
            Expr::Assign(own) => self.assign(&own.left),
            Expr::Binary(own) => {
                if let AddAssign(_) | SubAssign(_) | MulAssign(_) | DivAssign(_) | RemAssign(_) | BitXorAssign(_)
                | BitAndAssign(_) | BitOrAssign(_) | ShlAssign(_) | ShrAssign(_) = own.op
                {
                    self.assign(&own.left);
                }
            }
            _ => {}
        }
        inside(self);
    }

    fn visit_macro(&mut self, own: &syn::Macro) {
        fn holds(tokens: TokenStream, wanted: &dyn Fn(&str) -> bool) -> bool {
            tokens.into_iter().any(|token| match token {
                proc_macro2::TokenTree::Group(group) => holds(group.stream(), wanted),
                token => wanted(&token.to_string()),
            })
        }
        // Those of `anyhow` and its kin return. Inside a closure they would do the same, but only if its result fits.
        let returns = own.path.segments.last().is_some_and(|last| last.ident == "bail" || last.ident == "ensure");
        self.tries |= returns || holds(own.tokens.clone(), &|token| token == "?");
        self.leaves |= holds(own.tokens.clone(), &|token| ["return", "break", "continue"].contains(&token));
    }
}
