//! Takes `return`, `break` and `continue` out of code, so that its blocks can be closures. What follows a statement that may
//! jump is moved into the branches of it that do not, and a jump becomes the value of its block: the function's result, or in
//! a loop a `Flow` with the loop's variables. Where that cannot be done the code stays as it is, and needs `bool` conditions.

use super::effects::{Effects, bound_by};
use super::{Converter, is_plain, is_plain_source, items, state, taken, traits};
use proc_macro2::{Span, TokenStream, TokenTree};
use quote::{ToTokens, quote, quote_spanned};
use syn::visit::{self, Visit};
use syn::visit_mut::VisitMut;
use syn::{Block, Expr, ExprIf, Ident, Lifetime, Stmt, Type, parse_quote};

/// Code that follows two branches is written into both. This bounds what that may come to.
const MAX_BYTES: usize = 1 << 20;

/// Where a block's value goes.
#[derive(Clone, Default)]
struct Place<'a> {
    /// The function's result, unless only a loop is being converted.
    result: Option<&'a Type>,
    /// The loops around it that are being converted, the outermost first, with their labels and variables.
    loops: Vec<(Option<Lifetime>, Vec<Ident>)>,
    /// The value of a step of the innermost that comes to its end.
    end_of_step: String,
}

/// Whether a jump in the code depends on what may be a tensor.
fn may_jump_on_tensor(visit: impl FnOnce(&mut Search)) -> bool {
    let mut search = Search(false);
    visit(&mut search);
    search.0
}

struct Search(bool);

impl Visit<'_> for Search {
    fn visit_item(&mut self, _: &syn::Item) {}

    fn visit_expr(&mut self, expression: &Expr) {
        let is_open = match expression {
            Expr::If(syntax) => !is_plain(&syntax.cond),
            Expr::While(syntax) => !is_plain(&syntax.cond),
            Expr::ForLoop(syntax) => !is_plain_source(&syntax.expr),
            Expr::Closure(_) => return,
            _ => false,
        };
        self.0 |= is_open && Effects::of_blocks(expression).leaves;
        visit::visit_expr(self, expression);
    }
}

fn unreachable() -> TokenStream {
    quote!(::core::unreachable!())
}

fn leaves(statement: &Stmt) -> bool {
    let mut effects = Effects::default();
    effects.visit_stmt(statement);
    effects.leaves
}

fn mentions(tokens: TokenStream, names: &[Ident]) -> bool {
    tokens.into_iter().any(|token| match token {
        TokenTree::Group(group) => mentions(group.stream(), names),
        TokenTree::Ident(name) => names.contains(&name),
        TokenTree::Literal(text) => {
            let (text, forms) = (text.to_string(), |name: &Ident| [format!("{{{name}"), format!("{name}$")]);
            names.iter().flat_map(forms).any(|form| text.contains(&form))
        }
        TokenTree::Punct(_) => false,
    })
}

/// Whether matching on it may leave a value alive, such as a lock's guard, that Rust drops when the arm ends.
fn holds_value(matched: &Expr, has_bindings: bool) -> bool {
    match matched {
        Expr::Path(_) | Expr::Lit(_) => has_bindings,
        Expr::Field(syntax) => holds_value(&syntax.base, has_bindings),
        Expr::Paren(syn::ExprParen { expr, .. }) | Expr::Unary(syn::ExprUnary { expr, .. }) => {
            holds_value(expr, has_bindings)
        }
        Expr::Reference(syntax) => holds_value(&syntax.expr, false),
        _ => true,
    }
}

/// The same for the `let`s in a condition.
fn holds_value_in(condition: &Expr) -> bool {
    match condition {
        Expr::Let(syntax) => holds_value(&syntax.expr, !bound_by(&syntax.pat).is_empty()),
        Expr::Binary(syntax) => holds_value_in(&syntax.left) || holds_value_in(&syntax.right),
        _ => false,
    }
}

/// The names that the `let`s in a condition bind.
fn bound_in(condition: &Expr) -> Vec<Ident> {
    match condition {
        Expr::Let(syntax) => bound_by(&syntax.pat),
        Expr::Binary(syntax) => [bound_in(&syntax.left), bound_in(&syntax.right)].concat(),
        _ => Vec::new(),
    }
}

/// Makes an expression use clones of the variables that it would move, which a loop still needs.
fn clone_moved(expression: &mut Expr) {
    match expression {
        Expr::Path(syntax)
            if syntax.path.get_ident().is_some_and(|name| !name.to_string().starts_with(char::is_uppercase)) =>
        {
            *expression = parse_quote!(::core::clone::Clone::clone(&#syntax));
        }
        Expr::Paren(syn::ExprParen { expr, .. }) | Expr::Unary(syn::ExprUnary { expr, .. }) => clone_moved(expr),
        Expr::Binary(syntax) => [&mut syntax.left, &mut syntax.right].into_iter().for_each(|side| clone_moved(side)),
        Expr::Tuple(syn::ExprTuple { elems: all, .. })
        | Expr::Array(syn::ExprArray { elems: all, .. })
        | Expr::Call(syn::ExprCall { args: all, .. }) => all.iter_mut().for_each(clone_moved),
        Expr::MethodCall(syntax) => {
            syntax.args.iter_mut().for_each(clone_moved);
            if !matches!(*syntax.receiver, Expr::Path(_)) {
                clone_moved(&mut syntax.receiver);
            }
        }
        Expr::Struct(syntax) => syntax.fields.iter_mut().for_each(|field| {
            field.colon_token = Some(Default::default());
            clone_moved(&mut field.expr);
        }),
        _ => {}
    }
}

impl Place<'_> {
    /// Whether binding these names would hide a variable from the code that is moved under them.
    fn is_hidden_by(&self, names: &[Ident], next: Option<&TokenStream>) -> bool {
        self.loops.iter().any(|(_, state)| state.iter().any(|name| names.contains(name)))
            || next.is_some_and(|next| mentions(next.clone(), names))
    }

    /// Whether the user's code in `next` has been moved into `code`, so that what that declares would be dropped too late.
    fn is_moved_into(&self, code: &TokenStream, next: Option<&TokenStream>) -> bool {
        let is_users = |next: &String| *next != self.end_of_step && *next != unreachable().to_string();
        next.map(ToString::to_string).filter(is_users).is_some_and(|next| code.to_string().contains(&next))
    }

    /// The loop's own, which hygiene keeps apart from the user's names.
    fn exit(depth: usize) -> Ident {
        Ident::new(&format!("__exit{depth}"), Span::mixed_site())
    }

    /// The value that leaves the loops from number `depth` on, and then is `value`.
    fn escape(&self, depth: usize, value: TokenStream) -> TokenStream {
        self.loops.iter().enumerate().skip(depth).fold(value, |value, (depth, (_, variables))| {
            let (exit, state) = (Self::exit(depth), self.state(depth, variables));
            quote!((#exit.escape(#value), #state))
        })
    }

    fn state(&self, depth: usize, variables: &[Ident]) -> TokenStream {
        if depth + 1 == self.loops.len() {
            return state(variables);
        }
        variables.iter().rev().fold(quote!(()), |rest, name| quote!((::core::clone::Clone::clone(&#name), #rest)))
    }

    /// The value for a `break` or a `continue`.
    fn jump(&self, label: Option<&Lifetime>, method: TokenStream) -> Option<TokenStream> {
        let depth = self.loops.iter().rposition(|(other, _)| label.is_none() || other.as_ref() == label)?;
        let (exit, state) = (Self::exit(depth), self.state(depth, &self.loops[depth].1));
        Some(self.escape(depth + 1, quote!((#exit.#method(), #state))))
    }
}

impl Converter {
    /// The function's body, if it returns early on what may be a tensor.
    pub(super) fn function(mut self, body: &Block, result: &Type) -> Option<Block> {
        let jumping = body.stmts.iter().filter(|statement| leaves(statement));
        may_jump_on_tensor(|search| jumping.for_each(|statement| search.visit_stmt(statement))).then_some(())?;
        let mut effects = Effects::default();
        effects.visit_block(body);
        (self.error.is_some() || !effects.tries).then_some(())?;
        let body = self.block(&body.stmts, None, &Place { result: Some(result), ..Place::default() })?;
        Some(parse_quote!({
            #[allow(unused_mut, unused_assignments, unused_braces, unreachable_code, clippy::all)]
            #body
        }))
    }

    /// A loop that nothing leaves but for itself, if a `break` or a `continue` in it may depend on a tensor.
    pub(super) fn loop_with_jumps(mut self, expression: &Expr) -> Option<Expr> {
        let is_loop = matches!(expression, Expr::Loop(_) | Expr::While(_) | Expr::ForLoop(_));
        (is_loop && Effects::of_blocks(expression).leaves && !Effects::of(expression).leaves).then_some(())?;
        may_jump_on_tensor(|search| search.visit_expr(expression)).then_some(())?;
        let run = self.run_loop(expression, &Place::default(), quote!(()))?;
        Some(parse_quote!({
            #[allow(unused_mut, unused_assignments, unused_braces, unreachable_code, clippy::all)]
            { #run }
        }))
    }

    fn succeed(&self, value: TokenStream) -> TokenStream {
        self.error.as_ref().map_or(value.clone(), |error| quote!(::core::result::Result::<_, #error>::Ok(#value)))
    }

    /// A block that runs the statements and then `next`. Without that, their own value is the function's result.
    fn block(&mut self, statements: &[Stmt], next: Option<&TokenStream>, place: &Place) -> Option<TokenStream> {
        // Items are in scope in the whole of their block.
        let (items, others): (Vec<_>, Vec<_>) =
            statements.iter().cloned().partition(|syntax| matches!(syntax, Stmt::Item(_)));
        let statements = &[items, others].concat();
        let first = statements.iter().position(leaves).unwrap_or(statements.len());
        let mut plain = statements[..first].to_vec();
        plain.iter_mut().for_each(|statement| self.visit_stmt_mut(statement));
        let Some(jumping) = statements.get(first) else {
            return Some(next.map_or_else(|| quote!({ #(#plain)* }), |next| quote!({ { #(#plain)* }; #next })));
        };
        let bound = plain
            .iter()
            .flat_map(|syntax| if let Stmt::Local(local) = syntax { bound_by(&local.pat) } else { Vec::new() });
        let (Stmt::Expr(expression, semicolon), true) = (jumping, self.unset.is_empty()) else { return None };
        (!place.is_hidden_by(&Vec::from_iter(bound), next)).then_some(())?;
        let rest = match &statements[first + 1..] {
            [] if next.is_none() && semicolon.is_some() && !matches!(expression, Expr::Loop(_)) => Some(unreachable()),
            [] => next.cloned(),
            rest => Some(self.clone().block(rest, next, place)?),
        };
        let last = self.jumping(expression, rest.as_ref(), place)?;
        let declares = plain.iter().any(|syntax| matches!(syntax, Stmt::Local(_) | Stmt::Item(_)));
        (!(declares && place.is_moved_into(&last, next))).then_some(())?;
        Some(quote!({ #(#plain)* #last })).filter(|block| block.to_string().len() <= MAX_BYTES)
    }

    /// The same for one expression.
    fn arm(&self, expression: &Expr, next: Option<&TokenStream>, place: &Place) -> Option<TokenStream> {
        self.clone().block(&[Stmt::Expr(expression.clone(), None)], next, place)
    }

    fn converted(&mut self, expression: &Expr) -> Option<Expr> {
        let mut expression = Some(expression.clone()).filter(|syntax| !Effects::of(syntax).leaves)?;
        self.visit_expr_mut(&mut expression);
        Some(expression)
    }

    /// The same for one that may jump.
    fn jumping(&mut self, expression: &Expr, next: Option<&TokenStream>, place: &Place) -> Option<TokenStream> {
        match expression {
            Expr::Return(syntax) => {
                let (result, mut value) = (place.result?, self.converted(syntax.expr.as_ref()?)?);
                if place.loops.is_empty() {
                    return Some(value.into_token_stream());
                }
                clone_moved(&mut value);
                let question = self.error.as_ref().map(|_| quote!(?));
                Some(self.succeed(place.escape(0, quote!({ let __result: #result = #value; __result #question }))))
            }
            Expr::Break(syntax) if syntax.expr.is_none() => {
                Some(self.succeed(place.jump(syntax.label.as_ref(), quote!(stop))?))
            }
            Expr::Continue(syntax) => Some(self.succeed(place.jump(syntax.label.as_ref(), quote!(next))?)),
            Expr::Block(syntax) if syntax.label.is_none() => self.block(&syntax.block.stmts, next, place),
            Expr::If(syntax) => self.choice(syntax, next, place),
            Expr::Match(syntax) => {
                let value = self.converted(&syntax.expr)?;
                let arm = |syn::Arm { attrs, pat, guard, body, .. }: &syn::Arm| {
                    let guard = guard.as_ref().map(|(word, guard)| quote!(#word #guard));
                    let body = self.arm(body, next, place).filter(|_| !place.is_hidden_by(&bound_by(pat), next))?;
                    let holds = holds_value(&syntax.expr, !bound_by(pat).is_empty());
                    (!(holds && place.is_moved_into(&body, next))).then_some(())?;
                    Some(quote!(#(#attrs)* #pat #guard => #body,))
                };
                let arms = syntax.arms.iter().map(arm).collect::<Option<Vec<_>>>()?;
                Some(quote!(match #value { #(#arms)* }))
            }
            Expr::Loop(_) | Expr::While(_) | Expr::ForLoop(_) => {
                let (run, value) = (self.run_loop(expression, place, quote!(_))?, self.succeed(quote!(__value)));
                let Some(next) = next else {
                    return Some(quote!({ #run ::sporecast::jit::convert::escaped(__flow, |__value| #value) }));
                };
                let (takes, result) = (takes(next), self.annotation(place));
                Some(quote!({
                    #run
                    ::sporecast::jit::convert::resume(&__kind, __flow, |__value| #result {
                        #takes
                        match __value { ::core::option::Option::Some(__value) => #value, _ => #next }
                    })
                }))
            }
            _ => None,
        }
    }

    /// The result of a closure that has a block's value, where its `?` needs that said.
    fn annotation(&self, place: &Place) -> TokenStream {
        match (place.result.filter(|_| place.loops.is_empty()), &self.error) {
            (Some(result), _) => quote!(-> #result),
            (None, Some(error)) => quote!(-> ::core::result::Result<_, #error>),
            (None, None) => quote!(),
        }
    }

    fn choice(&mut self, syntax: &ExprIf, next: Option<&TokenStream>, place: &Place) -> Option<TokenStream> {
        let condition =
            self.converted(&syntax.cond).filter(|condition| !place.is_hidden_by(&bound_in(condition), next))?;
        let taken = self.clone().block(&syntax.then_branch.stmts, next, place)?;
        (!(holds_value_in(&syntax.cond) && place.is_moved_into(&taken, next))).then_some(())?;
        let other = match &syntax.else_branch {
            Some((_, other)) => self.arm(other, next, place)?,
            None => self.clone().block(&[], next, place)?,
        };
        if is_plain(&syntax.cond) {
            return Some(quote!(if #condition #taken else #other));
        }
        let native = quote!(if __taken #taken else #other);
        let (takes, result) = (takes(&native), self.annotation(place));
        let note = (!place.loops.is_empty())
            .then(|| quote!(::sporecast::jit::convert::Condition::note(&__condition, &__kind);));
        let call =
            quote_spanned!(syntax.if_token.span=> ::sporecast::jit::convert::Branch::branch(__condition, __block));
        Some(quote!({
            let __condition = #condition;
            #note
            let __block = |__taken: bool| #result { #takes #native };
            #call
        }))
    }

    /// Statements that run a loop, give its variables their last values, and leave how it ended in `__flow`. What escapes from it
    /// has the type `escaping`.
    fn run_loop(&mut self, expression: &Expr, place: &Place, escaping: TokenStream) -> Option<TokenStream> {
        let variables = self.threaded(&Effects::of_blocks(expression), &self.unset)?;
        let (label, body, span) = match expression {
            Expr::Loop(syntax) => (&syntax.label, syntax.body.clone(), syntax.loop_token.span),
            Expr::ForLoop(syntax) if !place.is_hidden_by(&bound_by(&syntax.pat), None) => {
                (&syntax.label, syntax.body.clone(), syntax.for_token.span)
            }
            Expr::While(syn::ExprWhile { label, cond, body, while_token, .. }) => {
                let word = syn::Token![if](while_token.span);
                (label, parse_quote!({ #word #cond #body else { break } }), while_token.span)
            }
            _ => return None,
        };
        let source = if let Expr::ForLoop(syntax) = expression {
            Some((&syntax.pat, self.converted(&syntax.expr)?))
        } else {
            None
        };
        let (mut inner, exit, given) = (place.clone(), Place::exit(place.loops.len()), state(&variables));
        inner.loops.push((label.as_ref().map(|label| label.name.clone()), variables.clone()));
        let end_of_step = self.succeed(inner.jump(None, quote!(next))?);
        inner.end_of_step = end_of_step.to_string();
        let body = self.clone().block(&body.stmts, Some(&end_of_step), &inner)?;
        let ((error, question), taken, traits) = (self.failure(), taken(&variables), traits());
        let body = if self.error.is_some() { body } else { quote!({ ::core::result::Result::Ok(#body) }) };
        let result = quote!(-> ::core::result::Result<_, #error>);
        let run = match source {
            Some((pattern, source)) => {
                let (items, method) = (items(&source), quote_spanned!(span=> until));
                quote!(#items.#method(&__kind, &#exit, #given, |#pattern, #taken| #result #body))
            }
            None => {
                let function = quote_spanned!(span=> ::sporecast::jit::convert::until);
                quote!(#function(&__kind, &#exit, #given, |#taken| #result #body))
            }
        };
        let kind = place.loops.is_empty().then(|| quote!(let __kind = ::sporecast::jit::convert::kind(0);));
        Some(quote! {
            #traits
            #kind
            let #exit = ::sporecast::jit::convert::Exit::<#escaping>::new();
            let (__flow, __state) = #run #question;
            #given = __state;
        })
    }
}

/// Statements with which a closure takes the variables that its code assigns.
fn takes(code: &TokenStream) -> TokenStream {
    let assigned = syn::parse2(code.clone()).map(|code| Effects::of(&code).assigned).unwrap_or_default();
    quote!(#(let mut #assigned = #assigned;)*)
}
