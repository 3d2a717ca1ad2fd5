//! What the lifetime rules forbid must not compile, and for the right reason.

#[test]
fn misuse_does_not_compile() {
    trybuild::TestCases::new().compile_fail("tests/misuse/*.rs");
}
