//! `#[jit]`.

use crate::options::Options;
use proc_macro2::{Span, TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{Attribute, Error, FnArg, Item, ItemFn, Pat, ReturnType, Signature, Type, parse_quote};

pub fn expand(options: TokenStream, item: TokenStream) -> TokenStream {
    let expansion = Options::parse(options.clone()).and_then(|parsed| match syn::parse2(item.clone()) {
        Ok(Item::Fn(syntax)) => function(syntax, &parsed),
        Ok(Item::Struct(syn::ItemStruct { attrs, .. }) | Item::Enum(syn::ItemEnum { attrs, .. })) => match parsed.ast {
            Some(span) => {
                refuse(span, "this type has no code to convert; put `#[jit(capture = ast)]` on its `construct`")
            }
            None => cell(&attrs, &item, &options),
        },
        Ok(Item::Impl(_)) => refuse(Span::call_site(), "put #[jit] on the cell's struct, or on single methods"),
        _ => refuse(Span::call_site(), "#[jit] goes on a struct, an enum, or a function or method with a body"),
    });
    // The item stays, so that its users give no errors of their own.
    expansion.unwrap_or_else(|error| [error.into_compile_error(), item].into_iter().collect())
}

fn refuse<T>(span: Span, message: &str) -> syn::Result<T> {
    Err(Error::new(span, message))
}

fn find(tokens: TokenStream, words: &[&str]) -> Option<Span> {
    tokens.into_iter().find_map(|token| match token {
        TokenTree::Ident(ident) => words.iter().any(|word| ident == word).then(|| ident.span()),
        TokenTree::Group(group) => find(group.stream(), words),
        _ => None,
    })
}

fn cell(attributes: &[Attribute], item: &TokenStream, options: &TokenStream) -> syn::Result<TokenStream> {
    let mut derives = attributes.iter().filter(|attribute| attribute.path().is_ident("derive"));
    if let Some(span) = derives.find_map(|derive| find(derive.to_token_stream(), &["Cell", "Argument"])) {
        return refuse(span, "#[jit] already derives `Cell` and `Argument`; remove this");
    }
    Ok(quote!(#[derive(::sporecast::Cell)] #[cell(compiled(#options))] #item))
}

/// Refuses what a cached call could not repeat, and gives the return type.
fn check(signature: &Signature) -> syn::Result<&Type> {
    const MUTABLE: &str = "compiled code cannot take `&mut`, because a cached call would not repeat the change; \
                           take `&`, and keep what changes in a `Parameter`";
    if let Some(span) = signature.asyncness.map(|syntax| syntax.span).or(signature.constness.map(|syntax| syntax.span))
    {
        return refuse(span, "a #[jit] function cannot be `async` or `const`; call a plain one from it");
    }
    for input in &signature.inputs {
        let (FnArg::Receiver(syn::Receiver { ty, .. }) | FnArg::Typed(syn::PatType { ty, .. })) = input;
        if matches!(&**ty, Type::Reference(reference) if reference.mutability.is_some()) {
            return Err(Error::new_spanned(input, MUTABLE));
        }
    }
    match &signature.output {
        ReturnType::Default => {
            refuse(signature.ident.span(), "a #[jit] function needs a result to carry its errors; return `Result<()>`")
        }
        ReturnType::Type(_, ty) => match find(ty.to_token_stream(), &["impl"]) {
            Some(span) => refuse(span, "a #[jit] function cannot return `impl Trait`; name the type"),
            None => Ok(ty),
        },
    }
}

fn function(ItemFn { attrs, vis, mut sig, mut block }: ItemFn, options: &Options) -> syn::Result<TokenStream> {
    let result = check(&sig)?.clone();
    if options.ast.is_some() {
        crate::convert::convert(&mut block, &result);
    }
    let (mut fields, mut patterns, walk) = (Vec::new(), Vec::new(), quote!(__walk));
    for (index, input) in sig.inputs.iter_mut().enumerate() {
        let typed = match input {
            FnArg::Receiver(syn::Receiver { self_token, .. }) => {
                fields.push(quote_spanned!(self_token.span=> #walk.field("self", &#self_token);));
                continue;
            }
            FnArg::Typed(typed) => typed,
        };
        let (name, argument) = match &*typed.pat {
            Pat::Ident(syntax) if syntax.by_ref.is_none() && syntax.subpat.is_none() => {
                (syntax.ident.unraw().to_string(), syntax.ident.clone())
            }
            pattern => {
                let argument = format_ident!("__argument{index}");
                patterns.push(quote!(let #pattern = #argument;));
                *typed.pat = parse_quote!(#argument);
                (format!("argument {index}"), argument)
            }
        };
        fields.push(quote_spanned!(typed.ty.span()=> #walk.field(#name, &#argument);));
    }
    // A converted block takes the variables that it assigns.
    let allowed = options.ast.map(|_| quote!(#[allow(unused_mut)]));
    let (site, statements) = (options.site(&sig.ident), &block.stmts);
    let finish = quote_spanned!(result.span()=> finish::<#result>);
    let (inner, outer): (Vec<_>, Vec<_>) =
        attrs.iter().partition(|syntax| matches!(syntax.style, syn::AttrStyle::Inner(_)));
    Ok(quote! {
        #(#outer)*
        #[track_caller]
        #allowed
        #vis #sig {
            #(#inner)*
            ::sporecast::jit::Site::begin(#site, |#walk: &mut ::sporecast::Walk<'_>| { #(#fields)* })
                .#finish(|| -> #result { #(#patterns)* #(#statements)* })
        }
    })
}
