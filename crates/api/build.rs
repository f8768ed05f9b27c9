//! Generates the gRPC types, with no need for protoc.

use std::{env, error::Error, fs, path::Path};

const PROTO_ROOT: &str = "../../proto";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={PROTO_ROOT}");
    let files = [
        "connect",
        "identity",
        "discovery",
        "report",
        "telemetry",
        "tenancy",
        "federation",
        "policy",
        "routes",
        "route_explain",
        "rollout",
        "replica",
        "gateway",
        "gateway_wire",
        "svid",
        "egress_rules",
        "tracing",
    ];
    let files =
        protox::compile(files.map(|name| format!("borough/v1/{name}.proto")), [PROTO_ROOT])?;
    tonic_prost_build::configure()
        .btree_map(".")
        // Few endpoints have one, and the plane holds every endpoint.
        .boxed(".borough.v1.Endpoint.topology")
        .boxed(".borough.v1.LocalPod.tracing")
        .build_transport(false)
        .codec_path("crate::codec::Frugal")
        .compile_fds(files)?;

    // The proxy frames these itself. They hold keys and tokens, and so get no `Debug`.
    tonic_prost_build::configure()
        .btree_map(".")
        .skip_debug(["."])
        .build_client(false)
        .build_server(false)
        .compile_fds(protox::compile(["spiffe/workload.proto"], [PROTO_ROOT])?)?;

    let public = ["telemetry", "tenancy", "policy", "rollout", "route_explain"]
        .map(|name| format!("borough/v1/{name}.proto"));
    let mut compiler = protox::Compiler::new([PROTO_ROOT])?;
    compiler.include_imports(true).include_source_info(true).open_files(public)?;
    fs::write(
        Path::new(&env::var("OUT_DIR")?).join("api.pb"),
        compiler.encode_file_descriptor_set(),
    )?;
    Ok(())
}
