//! Structs and enums seen alike, as variants with fields.

use proc_macro2::{TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{Data, DeriveInput, Fields, Generics, Ident, Member, parse_quote};

pub struct Variant<'a> {
    /// `Self` or `Self::Name`.
    pub path: TokenStream,
    pub fields: Vec<Field<'a>>,
}

pub struct Field<'a> {
    pub member: Member,
    /// What the variant's pattern calls it.
    pub binding: Ident,
    pub declaration: &'a syn::Field,
}

impl Variant<'_> {
    pub fn pattern(&self) -> TokenStream {
        let (path, fields) =
            (&self.path, self.fields.iter().map(|Field { member, binding, .. }| quote!(#member: ref #binding)));
        quote!(#path { #(#fields,)* .. })
    }
}

impl Field<'_> {
    pub fn name(&self) -> String {
        match &self.member {
            Member::Named(name) => name.unraw().to_string(),
            Member::Unnamed(index) => index.index.to_string(),
        }
    }
}

pub fn variants(input: &DeriveInput) -> syn::Result<Vec<Variant<'_>>> {
    fn variant<'a>(path: TokenStream, fields: &'a Fields) -> Variant<'a> {
        let field = |(index, (member, declaration)): (usize, (Member, &'a syn::Field))| Field {
            member,
            binding: format_ident!("__field{index}", span = declaration.ty.span()),
            declaration,
        };
        Variant { path, fields: fields.members().zip(fields).enumerate().map(field).collect() }
    }
    match &input.data {
        Data::Struct(data) => Ok(vec![variant(quote!(Self), &data.fields)]),
        Data::Enum(data) => Ok(data
            .variants
            .iter()
            .map(|syn::Variant { ident, fields, .. }| variant(quote!(Self::#ident), fields))
            .collect()),
        Data::Union(data) => {
            Err(syn::Error::new(data.union_token.span, "the fields of a union cannot be walked; use an enum"))
        }
    }
}

/// The type's generics, with `bound` on each field type that depends on them. A field that holds the type itself
/// gets none, or proving it would never end.
pub fn bounded(input: &DeriveInput, variants: &[Variant], bound: &TokenStream) -> Generics {
    fn mentions(tokens: TokenStream, wanted: &dyn Fn(&Ident) -> bool) -> bool {
        tokens.into_iter().any(|token| match token {
            TokenTree::Ident(ident) => wanted(&ident),
            TokenTree::Group(group) => mentions(group.stream(), wanted),
            _ => false,
        })
    }
    let mut generics = input.generics.clone();
    let is_parameter = |ident: &Ident| input.generics.type_params().any(|parameter| parameter.ident == *ident);
    let is_own = |ident: &Ident| *ident == input.ident || ident == "Self";
    for ty in variants.iter().flat_map(|variant| &variant.fields).map(|field| &field.declaration.ty) {
        if mentions(ty.to_token_stream(), &is_parameter) && !mentions(ty.to_token_stream(), &is_own) {
            generics.make_where_clause().predicates.push(parse_quote!(#ty: #bound));
        }
    }
    generics
}
