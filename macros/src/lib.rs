//! The `#[jit]` attribute and the derives of sporecast. Use them through that crate: they only call into it.

mod argument;
mod convert;
mod fields;
mod jit;
mod options;
mod output;

use proc_macro::TokenStream;
use syn::{DeriveInput, parse_macro_input};

/// Compiles a function, a method, or the `call` of a cell.
///
/// The first call runs the code with symbols for the sizes of its tensors, and records a graph. In later calls, of any
/// shape, the code's operations are only compared with that graph, which then runs. So the result is always that of
/// eager code, and side effects of the Rust code happen on every call.
///
/// On a function or a method, the arguments must implement `Argument`, and the result `Output` or a `Result` of it.
/// On a struct or an enum it also derives `Cell`.
///
/// | Option | Effect |
/// |---|---|
/// | `input_signature = expression` | Refuses calls that break this `jit::Signature`. |
/// | `shapes = auto`, `exact` or `full` | Which caches are used; see `jit::Shapes`. |
/// | `level = O0`, `O1` or `O2` | How much the compiler does; see `jit::Level`. |
/// | `fullgraph` | Code that cannot be one graph is an error, where it would be cut into segments. |
/// | `compile_once` | Later calls skip the code and the check, so it must depend on its arguments alone. |
/// | `capture = ast` | In this function's body, `if`, `while` and `for` take tensors. |
#[proc_macro_attribute]
pub fn jit(options: TokenStream, item: TokenStream) -> TokenStream {
    jit::expand(options.into(), item.into()).into()
}

/// Makes a struct or an enum a cell whose `call` is eager. Every field must implement `Argument`, or be marked
/// `#[cell(skip)]`, which hides it from checkpoints, optimizers and `compile_once`. A field of the type `CellSettings`
/// keeps the cell's hooks and other settings.
#[proc_macro_derive(Cell, attributes(cell))]
pub fn cell(item: TokenStream) -> TokenStream {
    finish(argument::cell(&parse_macro_input!(item as DeriveInput)))
}

/// Lets a struct or an enum be an argument of compiled code, or a field of a cell. `#[cell(skip)]` leaves a field out.
#[proc_macro_derive(Argument, attributes(cell))]
pub fn argument(item: TokenStream) -> TokenStream {
    finish(argument::argument(&parse_macro_input!(item as DeriveInput)))
}

/// Lets compiled code return a struct or an enum whose fields all implement `Output`.
#[proc_macro_derive(Output)]
pub fn output(item: TokenStream) -> TokenStream {
    finish(output::output(&parse_macro_input!(item as DeriveInput)))
}

fn finish(expansion: syn::Result<proc_macro2::TokenStream>) -> TokenStream {
    expansion.unwrap_or_else(syn::Error::into_compile_error).into()
}
