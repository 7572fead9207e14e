//! Takes the place of the crate `protobuf-build` in raft-proto's build script, and has only what that script calls.
//!
//! The original runs `protoc`, and bundles it for only some platforms. This one parses the schema in Rust.

use std::path::PathBuf;
use std::{env, fs};

#[derive(Default)]
pub struct Builder {
    schemas: PathBuf,
}

impl Builder {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn search_dir_for_protos(self, directory: &str) -> Self {
        Self { schemas: directory.into() }
    }

    /// The parser has the one file that the schema imports built in.
    pub fn includes(self, _: &[String]) -> Self {
        self
    }

    pub fn include_google_protos(self) -> Self {
        self
    }

    pub fn generate(self) {
        let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it")).join("protos");
        fs::create_dir_all(&out).expect("the output directory is writable");
        fs::write(out.join("mod.rs"), "pub mod eraftpb;\n").expect("the output directory is writable");
        protobuf_codegen_pure::Codegen::new()
            .include(&self.schemas)
            .input(self.schemas.join("eraftpb.proto"))
            .out_dir(out)
            .run()
            .expect("raft-proto's schema is valid");
    }
}
