//! `#[derive(Argument)]` and `#[derive(Cell)]`.

use crate::fields::{Variant, bounded, variants};
use crate::options::Options;
use proc_macro2::{Group, TokenStream};
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Attribute, DeriveInput, Generics, parse_quote};

/// For each word, what is in the parentheses of `#[cell(word(..))]` if it is among the attributes. Any other is an error.
fn marks<const N: usize>(attributes: &[Attribute], words: [&str; N]) -> syn::Result<[Option<TokenStream>; N]> {
    let mut found = words.map(|_| None);
    for attribute in attributes.iter().filter(|attribute| attribute.path().is_ident("cell")) {
        attribute.parse_nested_meta(|meta| {
            let Some(word) = words.iter().position(|word| meta.path.is_ident(word)) else {
                return Err(meta.error("the only option is `#[cell(skip)]`, on a field"));
            };
            found[word] = Some(meta.input.parse::<Option<Group>>()?.map(|group| group.stream()).unwrap_or_default());
            Ok(())
        })?;
    }
    Ok(found)
}

/// The variants without their skipped fields, and the generics under which the others can be walked.
fn walked(input: &DeriveInput) -> syn::Result<(Vec<Variant<'_>>, Generics)> {
    let mut variants = variants(input)?;
    for variant in &mut variants {
        for field in std::mem::take(&mut variant.fields) {
            if marks(&field.declaration.attrs, ["skip"])?[0].is_none() {
                variant.fields.push(field);
            }
        }
    }
    let generics = bounded(input, &variants, &quote!(::sporecast::Argument));
    Ok((variants, generics))
}

pub fn argument(input: &DeriveInput) -> syn::Result<TokenStream> {
    walk(input, &quote!(own_type))
}

/// `announce` is the method of `Walk` that is given the value itself.
fn walk(input: &DeriveInput, announce: &TokenStream) -> syn::Result<TokenStream> {
    let (variants, generics) = walked(input)?;
    let arms = variants.iter().enumerate().map(|(index, variant)| {
        let (pattern, tag) = (variant.pattern(), (variants.len() > 1).then(|| quote!(__walk.key(&#index);)));
        let fields = variant.fields.iter().map(|field| {
            let (name, binding) = (field.name(), &field.binding);
            let walk = quote!(__walk);
            quote_spanned!(field.declaration.ty.span()=> #walk.field(#name, #binding);)
        });
        quote!(#pattern => { #tag #(#fields)* })
    });
    let (name, (parameters, arguments, bounds)) = (&input.ident, generics.split_for_impl());
    Ok(quote! {
        #[automatically_derived]
        impl #parameters ::sporecast::Argument for #name #arguments #bounds {
            fn walk(&self, __walk: &mut ::sporecast::Walk<'_>) {
                __walk.#announce(self);
                match *self { #(#arms)* }
            }
        }
    })
}

/// The method that gives the first field of the type `CellSettings`. A macro cannot tell a type from its name, so method
/// resolution does: that type's own `as_cell_settings` goes before the trait's.
fn own_settings(variants: &[Variant]) -> TokenStream {
    let arms = variants.iter().map(|variant| {
        let (pattern, bindings) = (variant.pattern(), variant.fields.iter().map(|field| &field.binding));
        quote!(#pattern => ::core::option::Option::None #(.or(#bindings.as_cell_settings()))*,)
    });
    quote! {
        #[inline]
        fn own_settings(&self) -> ::core::option::Option<&::sporecast::CellSettings> {
            trait __OtherField {
                #[inline]
                fn as_cell_settings(&self) -> ::core::option::Option<&::sporecast::CellSettings> {
                    ::core::option::Option::None
                }
            }
            impl<__T: ?::core::marker::Sized> __OtherField for __T {}
            match *self { #(#arms)* }
        }
    }
}

pub fn cell(input: &DeriveInput) -> syn::Result<TokenStream> {
    let (argument, (variants, mut generics), name) = (walk(input, &quote!(own_cell))?, walked(input)?, &input.ident);
    if !generics.params.is_empty() {
        generics.make_where_clause().predicates.push(parse_quote!(Self: ::core::marker::Send + ::core::marker::Sync));
    }
    // `#[jit]` leaves the first mark, and the library's own layers have the second.
    let [compiled, layer] = marks(&input.attrs, ["compiled", "layer"])?;
    let layer = layer.map(|_| {
        quote!(
            #[inline]
            fn is_layer(&self) -> bool {
                true
            }
        )
    });
    let site = match compiled.map(Options::parse).transpose()?.map(|options| options.site(name)) {
        Some(site) => quote!(::core::option::Option::Some(#site)),
        None => quote!(::core::option::Option::None),
    };
    let (own_settings, (parameters, arguments, bounds)) = (own_settings(&variants), generics.split_for_impl());
    Ok(quote! {
        #argument

        #[automatically_derived]
        impl #parameters ::sporecast::Cell for #name #arguments #bounds {
            #own_settings
        }

        #[automatically_derived]
        impl #parameters ::sporecast::jit::Dispatch for #name #arguments #bounds {
            #[inline]
            fn jit_site(&self) -> ::core::option::Option<&'static ::sporecast::jit::Site> {
                #site
            }

            #layer
        }
    })
}
