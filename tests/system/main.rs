//! Tests of the built product, run as a user would run it. `weft_tests` is their harness.

mod harness;
mod launcher;
