//! `#[derive(Output)]`.

use crate::fields::{Field, Variant, bounded, variants};
use proc_macro2::TokenStream;
use quote::quote;
use syn::DeriveInput;

pub fn output(input: &DeriveInput) -> syn::Result<TokenStream> {
    let (variants, output) = (variants(input)?, quote!(::sporecast::Output));
    let take_apart = variants.iter().enumerate().map(|(index, variant)| {
        let (pattern, bindings) = (variant.pattern(), variant.fields.iter().map(|field| &field.binding));
        quote!(#pattern => {
            #output::take_apart(&#index, __parts);
            #(#output::take_apart(#bindings, __parts);)*
        })
    });
    let put_together = variants.iter().enumerate().map(|(index, Variant { path, fields })| {
        let fields = fields.iter().map(|Field { member, .. }| quote!(#member: #output::put_together(__parts)));
        quote!(#index => #path { #(#fields),* },)
    });
    let generics = bounded(input, &variants, &output);
    let (name, (parameters, arguments, bounds)) = (&input.ident, generics.split_for_impl());
    Ok(quote! {
        #[automatically_derived]
        impl #parameters #output for #name #arguments #bounds {
            fn take_apart(&self, __parts: &mut ::sporecast::jit::Parts) {
                match *self { #(#take_apart)* }
            }

            fn put_together(__parts: &mut ::sporecast::jit::Parts) -> Self {
                match <usize as #output>::put_together(__parts) {
                    #(#put_together)*
                    _ => ::core::unreachable!("`take_apart` gave the number of a variant"),
                }
            }
        }
    })
}
