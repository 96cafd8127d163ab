//! `capture = ast`: rewrites each `if`, `while` and `for` that may be on a tensor. A macro cannot see types, so the
//! block becomes a closure that takes the variables it assigns and gives them back, and a trait chooses what runs it.

mod effects;
mod jumps;

use effects::{Effects, bound_by, targets};
use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;
use syn::visit_mut::{self, VisitMut};
use syn::{BinOp, Block, Expr, ExprForLoop, ExprIf, ExprWhile, Ident, Type, UnOp, parse_quote};

pub fn convert(block: &mut Block, result: &Type) {
    let is_result =
        matches!(result, Type::Path(syntax) if syntax.path.segments.last().is_some_and(|last| last.ident == "Result"));
    let error = is_result.then(|| quote!(<#result as ::sporecast::jit::Return>::Error));
    let mut converter = Converter { error, unset: Vec::new(), in_closure: None };
    match converter.clone().function(block, result) {
        Some(converted) => *block = converted,
        None => converter.visit_block_mut(block),
    }
}

#[derive(Clone)]
struct Converter {
    /// The type that `?` gives here, if it is known.
    error: Option<TokenStream>,
    /// The variables that have been declared without a value, and not yet given one.
    unset: Vec<Ident>,
    /// Inside a closure of the user's, the variables that are its own. A block cannot take the others by value.
    in_closure: Option<Vec<Ident>>,
}

/// Whether the syntax alone shows that Rust itself must decide.
fn is_plain(condition: &Expr) -> bool {
    use BinOp::*;
    match condition {
        Expr::Binary(syntax) => matches!(syntax.op, And(_) | Or(_) | Eq(_) | Ne(_) | Lt(_) | Le(_) | Gt(_) | Ge(_)),
        Expr::Unary(syntax) => matches!(syntax.op, UnOp::Not(_)) && is_plain(&syntax.expr),
        Expr::Paren(syntax) => is_plain(&syntax.expr),
        other => matches!(other, Expr::Let(_) | Expr::Lit(_)),
    }
}

/// The same for what a `for` goes over.
fn is_plain_source(source: &Expr) -> bool {
    const ADAPTERS: [&str; 12] = [
        "iter",
        "iter_mut",
        "into_iter",
        "enumerate",
        "zip",
        "rev",
        "map",
        "skip",
        "step_by",
        "chain",
        "windows",
        "values",
    ];
    match source {
        Expr::Range(syntax) => {
            syntax.start.is_none()
                || syntax.end.as_deref().is_none_or(|end| matches!(end, Expr::Lit(_) | Expr::Cast(_)))
        }
        Expr::MethodCall(syntax) => ADAPTERS.iter().any(|name| syntax.method == name),
        Expr::Reference(syntax) => syntax.mutability.is_some() || is_plain_source(&syntax.expr),
        Expr::Paren(syntax) => is_plain_source(&syntax.expr),
        other => matches!(other, Expr::Array(_) | Expr::Repeat(_) | Expr::Macro(_)),
    }
}

/// What a `for` goes over, as a value whose type chooses how.
fn items(source: &Expr) -> TokenStream {
    match source {
        Expr::Range(syn::ExprRange { start: Some(start), end: Some(end), limits, .. }) => {
            let method = if matches!(limits, syn::RangeLimits::Closed(_)) { quote!(inclusive) } else { quote!(items) };
            quote!(::sporecast::jit::convert::Ends(#start, #end).#method())
        }
        _ => quote_spanned!(source.span()=> ::sporecast::jit::convert::Source(#source).items()),
    }
}

/// The imports that [`items`] needs.
fn traits() -> TokenStream {
    quote!(
        #[allow(unused_imports)]
        use ::sporecast::jit::convert::{PlainEnds as _, PlainSource as _};
    )
}

fn plain(condition: &Expr) -> Expr {
    syn::parse_quote_spanned!(condition.span()=> ::sporecast::jit::convert::Plain::get(#condition))
}

impl VisitMut for Converter {
    fn visit_item_mut(&mut self, _: &mut syn::Item) {}

    fn visit_expr_const_mut(&mut self, _: &mut syn::ExprConst) {}

    fn visit_expr_closure_mut(&mut self, closure: &mut syn::ExprClosure) {
        let outer = (self.error.take(), self.in_closure.replace(closure.inputs.iter().flat_map(bound_by).collect()));
        visit_mut::visit_expr_closure_mut(self, closure);
        (self.error, self.in_closure) = outer;
    }

    fn visit_local_mut(&mut self, local: &mut syn::Local) {
        visit_mut::visit_local_mut(self, local);
        let names = bound_by(&local.pat);
        self.unset.retain(|name| !names.contains(name));
        self.in_closure.iter_mut().for_each(|declared| declared.extend(names.clone()));
        self.unset.extend(names.into_iter().filter(|_| local.init.is_none()));
    }

    fn visit_expr_if_mut(&mut self, syntax: &mut ExprIf) {
        self.visit_expr_mut(&mut syntax.cond);
        let before = self.unset.clone();
        self.visit_block_mut(&mut syntax.then_branch);
        if let Some((_, other)) = &mut syntax.else_branch {
            self.unset = before;
            self.visit_expr_mut(other);
            // Only a block or another `if` may follow `else`.
            if !matches!(**other, Expr::Block(_) | Expr::If(_)) {
                **other = parse_quote!({ #other });
            }
        }
    }

    fn visit_expr_mut(&mut self, expression: &mut Expr) {
        if let Some(converted) = self.clone().loop_with_jumps(expression) {
            return *expression = converted;
        }
        if let Expr::ForLoop(syntax) = expression
            && !is_plain_source(&syntax.expr)
        {
            let (effects, unset) = (Effects::of_blocks(expression), self.unset.clone());
            let assigned = self.threaded(&effects, &unset).filter(|_| !effects.leaves);
            visit_mut::visit_expr_mut(self, expression);
            if let (Expr::ForLoop(syntax), Some(assigned)) = (&*expression, assigned) {
                *expression = self.each(syntax, &assigned);
            }
            return;
        }
        let (Expr::If(ExprIf { cond, .. }) | Expr::While(ExprWhile { cond, .. })) = &*expression else {
            visit_mut::visit_expr_mut(self, expression);
            if let Expr::Assign(syntax) = expression {
                self.unset.retain(|name| !targets(&syntax.left).contains(name));
            }
            return;
        };
        let (is_plain, unset) = (is_plain(cond), self.unset.clone());
        let mut effects = Effects::of_blocks(expression);
        visit_mut::visit_expr_mut(self, expression);
        match expression {
            _ if is_plain => {}
            Expr::If(ExprIf { cond, .. }) | Expr::While(ExprWhile { cond, .. })
                if effects.leaves || effects.tries && self.error.is_none() =>
            {
                **cond = plain(cond);
            }
            Expr::If(syntax) => *expression = self.branch(syntax, &effects.assigned, &unset),
            Expr::While(syntax) => {
                effects.assigned.retain(|name| !unset.contains(name));
                *expression = self.repeat(syntax, &effects.assigned);
            }
            _ => {}
        }
    }
}

impl Converter {
    /// The variables that a loop's closure takes and gives back, if it can be one.
    fn threaded(&self, effects: &Effects, unset: &[Ident]) -> Option<Vec<Ident>> {
        let is_own =
            |name| self.in_closure.as_ref().is_none_or(|declared| declared.contains(name)) && !unset.contains(name);
        (effects.assigned.iter().all(is_own) && !(effects.tries && self.error.is_none()))
            .then(|| effects.assigned.clone())
    }

    /// The error type of a loop's closure, and what takes the value out of its result.
    fn failure(&self) -> (TokenStream, TokenStream) {
        match &self.error {
            Some(error) => (error.clone(), quote!(?)),
            None => (quote!(::sporecast::jit::convert::Never), quote!(.unwrap_or_else(|never| match never {}))),
        }
    }

    fn each(&self, syntax: &ExprForLoop, assigned: &[Ident]) -> Expr {
        let (pattern, body, given, taken) = (&syntax.pat, &syntax.body, state(assigned), taken(assigned));
        let ((error, question), items, traits) = (self.failure(), items(&syntax.expr), traits());
        let each = quote_spanned!(syntax.for_token.span=> each);
        parse_quote!({
            #traits
            #[allow(unused_mut, unused_assignments, unreachable_code, clippy::all)]
            {
                #given = #items.#each(#given, |#pattern, #taken| {
                    #body
                    ::core::result::Result::<_, #error>::Ok(#given)
                }) #question;
            }
        })
    }

    fn branch(&self, syntax: &ExprIf, assigned: &[Ident], unset: &[Ident]) -> Expr {
        let (condition, span) = (&syntax.cond, syntax.if_token.span);
        let native = ExprIf { attrs: Vec::new(), cond: parse_quote!(__taken), ..syntax.clone() };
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

    fn repeat(&self, syntax: &ExprWhile, assigned: &[Ident]) -> Expr {
        let (condition, body, given) = (&syntax.cond, &syntax.body, state(assigned));
        let (taken, (error, question)) = (taken(assigned), self.failure());
        let call = quote_spanned!(syntax.while_token.span=> ::sporecast::jit::convert::Repeat::repeat(__first, __state, __block));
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

/// The pattern for a [`state`].
fn taken(names: &[Ident]) -> TokenStream {
    names.iter().rev().fold(quote!(()), |rest, name| quote!((mut #name, #rest)))
}
