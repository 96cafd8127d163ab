//! Misusing a macro is a compile error that says what to do. `TRYBUILD=overwrite` rewrites the expected messages.

#[test]
fn misuse_is_explained() {
    trybuild::TestCases::new().compile_fail("cases/*.rs");
}
