//! A program that is known to start in an image with no libraries.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use elf::endian::AnyEndian;
use elf::{ElfBytes, abi};

pub struct Program {
    pub bytes: Vec<u8>,
    /// As OCI names it.
    pub architecture: &'static str,
}

impl Program {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        Self::check(bytes).with_context(|| format!("{} cannot go in the image", path.display()))
    }

    fn check(bytes: Vec<u8>) -> Result<Self> {
        let file = ElfBytes::<AnyEndian>::minimal_parse(&bytes).context("it is not an ELF file")?;
        // A static PIE has a dynamic section too, but names no loader and no library.
        let loader = file.segments().into_iter().flatten().any(|s| s.p_type == abi::PT_INTERP);
        let library = file.dynamic()?.into_iter().flatten().any(|d| d.d_tag == abi::DT_NEEDED);
        ensure!(
            !loader && !library,
            "it is not static; check that RUSTFLAGS and Cargo's configuration do not turn \
             crt-static off, and that no dependency links a shared library"
        );
        let architecture = match file.ehdr.e_machine {
            abi::EM_X86_64 => "amd64",
            abi::EM_AARCH64 => "arm64",
            other => bail!("its ELF machine is {other}; build on x86-64 or 64-bit Arm"),
        };
        Ok(Self { bytes, architecture })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A 64-bit file with one segment, which holds one dynamic entry.
    fn file(machine: u16, segment: u32, tag: i64) -> Vec<u8> {
        let mut bytes = vec![0; 136];
        let mut put = |at: usize, field: &[u8]| bytes[at..at + field.len()].copy_from_slice(field);
        put(0, b"\x7fELF\x02\x01\x01");
        put(18, &machine.to_le_bytes());
        put(32, &[64]); // e_phoff
        put(54, &[56, 0, 1]); // e_phentsize, e_phnum
        put(64, &segment.to_le_bytes());
        put(72, &[120]); // p_offset
        put(96, &[16]); // p_filesz
        put(120, &tag.to_le_bytes());
        bytes
    }

    fn refusal(bytes: Vec<u8>) -> String {
        Program::check(bytes).err().unwrap().to_string()
    }

    #[test]
    fn a_static_pie_gives_its_architecture() {
        let program = Program::check(file(abi::EM_AARCH64, abi::PT_DYNAMIC, abi::DT_RELA)).unwrap();
        assert_eq!(program.architecture, "arm64");
    }

    #[test]
    fn a_program_that_needs_a_loader_or_a_library_is_refused() {
        for (segment, tag) in [(abi::PT_INTERP, abi::DT_NULL), (abi::PT_DYNAMIC, abi::DT_NEEDED)] {
            assert!(refusal(file(abi::EM_X86_64, segment, tag)).contains("not static"));
        }
    }

    #[test]
    fn another_format_or_machine_is_refused() {
        assert!(refusal(b"#!/bin/sh".to_vec()).contains("not an ELF file"));
        assert!(refusal(file(abi::EM_MIPS, abi::PT_LOAD, abi::DT_NULL)).contains("machine"));
    }
}
