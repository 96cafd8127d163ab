//! What stands in the parentheses of `#[jit(..)]`.

use proc_macro2::{Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::meta::ParseNestedMeta;
use syn::parse::Parser;
use syn::{Error, Expr, Ident};

#[derive(Default)]
pub struct Options {
    /// Calls of `JitConfig`'s methods.
    config: Vec<TokenStream>,
    signature: Option<Expr>,
    /// Where `capture = ast` stands, if it does.
    pub ast: Option<Span>,
}

/// The position of an option's value among those allowed.
fn choice(meta: &ParseNestedMeta, allowed: &[&str]) -> syn::Result<usize> {
    let message = format!("write one of these, without quotes: {}", allowed.join(", "));
    let value: Ident = meta.value()?.parse().map_err(|error| Error::new(error.span(), &message))?;
    allowed.iter().position(|name| value == name).ok_or_else(|| Error::new(value.span(), message))
}

impl Options {
    pub fn parse(tokens: TokenStream) -> syn::Result<Self> {
        let mut options = Self::default();
        syn::meta::parser(|meta| options.add(&meta)).parse2(tokens).map(|()| options)
    }

    fn add(&mut self, meta: &ParseNestedMeta) -> syn::Result<()> {
        let name = meta.path.require_ident()?;
        match name.to_string().as_str() {
            "fullgraph" => self.config.push(quote!(fullgraph(true))),
            "compile_once" => self.config.push(quote!(compile_once(true))),
            "level" => {
                let level = &[quote!(O0), quote!(O1), quote!(O2)][choice(meta, &["O0", "O1", "O2"])?];
                self.config.push(quote!(level(::sporecast::jit::Level::#level)));
            }
            "shapes" => {
                let shapes = &[quote!(Auto), quote!(Exact), quote!(Full)][choice(meta, &["auto", "exact", "full"])?];
                self.config.push(quote!(shapes(::sporecast::jit::Shapes::#shapes)));
            }
            "capture" => self.ast = (choice(meta, &["trace", "ast"])? == 1).then(|| name.span()),
            "input_signature" => self.signature = Some(meta.value()?.parse()?),
            _ => {
                return Err(meta.error(
                    "the options are `input_signature`, `shapes`, `level`, `fullgraph`, `compile_once` and `capture`",
                ));
            }
        }
        Ok(())
    }

    /// An expression for a reference to a new static `Site`.
    pub fn site(&self, name: &Ident) -> TokenStream {
        let location = quote_spanned!(name.span()=> ::core::concat!(::core::file!(), ":", ::core::line!()));
        let (name, config) = (syn::ext::IdentExt::unraw(name).to_string(), &self.config);
        let signature = match &self.signature {
            Some(signature) => quote!(::core::option::Option::Some(#signature)),
            None => quote!(::core::option::Option::None),
        };
        quote!({
            static SITE: ::sporecast::jit::Site = ::sporecast::jit::Site::new(#name, #location, || {
                (::sporecast::jit::JitConfig::new()#(.#config)*, #signature)
            });
            &SITE
        })
    }
}
