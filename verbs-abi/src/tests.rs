//! Has the C compiler compare our declarations with the installed headers.

use std::io::Write;
use std::process::{Command, Stdio};

pub(crate) struct Layout {
    pub c_type: &'static str,
    pub size: usize,
    /// Each field's name, offset and size.
    pub fields: &'static [(&'static str, usize, usize)],
}

/// Structures that later releases of rdma-core extend at the end.
const EXTENSIBLE: [&str; 3] = ["struct ibv_device_attr_ex", "struct ibv_qp_ex", "struct ibv_qp_init_attr_ex"];

fn check(conditions: impl IntoIterator<Item = String>) -> Result<(), String> {
    let mut source = String::from("#include <rdma/rdma_cma.h>\n");
    source.extend(conditions.into_iter().map(|condition| format!("_Static_assert({condition}, \"{condition}\");\n")));
    let mut command = Command::new("cc");
    command.args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped());
    let mut compiler = command.spawn().expect("a C compiler is installed");
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    let output = compiler.wait_with_output().unwrap();
    if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into_owned()) }
}

fn conditions(&Layout { c_type, size, fields }: &Layout) -> Vec<String> {
    // This one grows at the front, so its members keep their distance from the end.
    let grows_at_front = c_type == "struct verbs_context";
    let origin = if grows_at_front { format!("sizeof({c_type}) - {size}") } else { "0".into() };
    let relation = if grows_at_front || EXTENSIBLE.contains(&c_type) { ">=" } else { "==" };
    let mut conditions = vec![format!("sizeof({c_type}) {relation} {size}")];
    for (name, offset, size) in fields.iter().filter(|field| !field.0.starts_with("_unused") && field.0 != "_cq") {
        let name = name.trim_start_matches("r#");
        conditions.push(format!("offsetof({c_type}, {name}) == {origin} + {offset}"));
        conditions.push(format!("sizeof((({c_type} *)0)->{name}) == {size}"));
    }
    conditions
}

#[test]
fn layouts_match_the_installed_headers() {
    let layouts = [crate::device::LAYOUTS, crate::objects::LAYOUTS, crate::work::LAYOUTS, crate::cm::LAYOUTS];
    check(layouts.into_iter().flatten().flat_map(conditions)).unwrap_or_else(|errors| panic!("{errors}"));
}

#[test]
fn constants_match_the_installed_headers() {
    let conditions = crate::constants::VALUES.iter().map(|(name, value)| format!("{name} == {value}"));
    check(conditions).unwrap_or_else(|errors| panic!("{errors}"));
}

#[test]
fn a_misplaced_field_is_noticed() {
    let swapped = Layout { c_type: "struct ibv_sge", size: 16, fields: &[("lkey", 8, 4), ("length", 12, 4)] };
    assert!(check(conditions(&swapped)).unwrap_err().contains("offsetof(struct ibv_sge, lkey)"));
}
