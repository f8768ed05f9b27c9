//! Generates the gRPC types, with no need for protoc.

use std::error::Error;

const PROTO_ROOT: &str = "../../proto";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={PROTO_ROOT}");
    let files = ["identity", "discovery", "report", "telemetry", "tenancy", "federation"];
    let files =
        protox::compile(files.map(|name| format!("borough/v1/{name}.proto")), [PROTO_ROOT])?;
    tonic_prost_build::configure().btree_map(".").build_transport(false).compile_fds(files)?;
    Ok(())
}
