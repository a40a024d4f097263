//! Tar archives, with their links, their sparse files and the outlines of their weights.

use std::fs;
use std::path::Path;

use store::{Depth, Repository, Source};
use tar::{Builder, EntryType, Header};

const BLOCK_BYTES: usize = 512;

pub fn seeds() -> Vec<Vec<u8>> {
    use EntryType::{Directory, Fifo, GNULongName, Link, Regular, Symlink, XHeader};
    let config = (Regular, "config.json", "{}");
    let map = format!("{:\0<BLOCK_BYTES$}ab", "2\n1\n1\n5\n1\n");
    let archives: [&[_]; _] = [
        &[config, (Regular, "model.safetensors", "\x02\0\0\0\0\0\0\0{}"), config],
        &[config, (Directory, "a/", ""), (Symlink, "a/b", "../config.json"), (Link, "a/c", "a/b")],
        &[(GNULongName, "", "a/b/config.json\0"), config, (Fifo, "a", "")],
        &[config, (Regular, "pytorch_model.bin", "PK\x03\x04"), (Link, "d", "config.json")],
        &[
            config,
            (XHeader, "", "21 GNU.sparse.size=9\n22 GNU.sparse.map=3,2\n"),
            (Regular, "e", "ab"),
        ],
        &[
            config,
            (XHeader, "", "22 GNU.sparse.major=1\n25 GNU.sparse.realsize=9\n"),
            (Regular, "f", &map),
        ],
    ];
    archives.map(pack).into()
}

/// An entry is its type, its name, and its contents or where it leads.
fn pack(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    for &(kind, name, mut contents) in entries {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        if kind.is_symlink() || kind.is_hard_link() {
            header.set_link_name_literal(std::mem::take(&mut contents)).unwrap();
        }
        header.set_size(contents.len() as u64);
        header.set_cksum();
        builder.append(&header, contents.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap()
}

/// Whatever the depth, only plain files and folders are made, and only in the copy's own folder.
pub fn parse(input: &[u8]) -> bool {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.tar");
    fs::write(&path, with_checksums(input)).unwrap();
    let source = Source {
        model: path.to_string_lossy().into(),
        cache: Some(folder.path().into()),
        max_unpacked_bytes: Some(1 << 20),
        discards_copy: true,
        ..Source::default()
    };
    let depth = [Depth::Whole, Depth::Outline, Depth::Config][input.len() % 3];
    let opened = Repository::inspect(depth, &source, &mut Vec::new());
    let is_accepted = opened.map(|it| assert_plain(it.folder().unwrap())).is_ok();
    for name in store::files_below(folder.path()).unwrap() {
        assert!(name == "model.tar" || name.ends_with("/lock"), "{name} is left");
    }
    is_accepted
}

/// A changed header would seldom get past its checksum.
fn with_checksums(input: &[u8]) -> Vec<u8> {
    let mut bytes = input.to_vec();
    for block in bytes.chunks_exact_mut(BLOCK_BYTES) {
        let mut header = Header::from_byte_slice(block).clone();
        if header.as_gnu().is_some() || header.as_ustar().is_some() {
            header.set_cksum();
            block.copy_from_slice(header.as_bytes());
        }
    }
    bytes
}

fn assert_plain(path: &Path) {
    let kind = path.symlink_metadata().unwrap().file_type();
    assert!(kind.is_file() || kind.is_dir(), "{path:?} is a {kind:?}");
    path.read_dir().into_iter().flatten().for_each(|entry| assert_plain(&entry.unwrap().path()));
}
