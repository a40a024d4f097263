use std::fs;

use plimsoll_store::{Repository, Source};

use crate::{Folder, LFS_POINTER, fails, source};

#[test]
fn loading_leaves_the_folder_as_it_was() {
    let folder = Folder::new("llama")
        .copy("tokenizer.model", "tokenizers/bpe.model")
        .copy("pytorch_model.bin", "checkpoints/zip.bin");
    let modified = || folder.0.path().metadata().unwrap().modified().unwrap();
    let before = modified();
    let repository = folder.open();
    repository.tokenizer().unwrap();
    repository.checkpoint().unwrap().open().unwrap();
    assert_eq!(repository.config()["model_type"], "llama");
    assert_eq!((repository.commit(), repository.pipeline_tag()), (None, None));
    assert_eq!(repository.json("generation_config.json").unwrap(), None);
    assert!(repository.has("tokenizer.model").unwrap() && !repository.has("other").unwrap());
    assert_eq!((modified(), fs::read_dir(folder.0.path()).unwrap().count()), (before, 3));
}

#[test]
fn a_mistyped_path_is_not_sent_to_the_hub() {
    for path in ["/no/such/model", "./model", "../a/b", "a/b/c", "~/model", "two words", ""] {
        fails(Repository::open(&source(path)), &[path, "neither a folder"]);
    }
    let folder = Folder::new("t5");
    let file = folder.0.path().join("config.json");
    fails(Repository::open(&source(file.display())), &["config.json", "is a file"]);
}

#[test]
fn a_bad_configuration_is_named() {
    for text in ["{", "[]", ""] {
        fails(Folder::new("t5").write("config.json", text).try_open(), &["config.json", "JSON"]);
    }
    fails(Folder::new("t5").write("config.json", LFS_POINTER).try_open(), &["git lfs pull"]);

    let folder = Folder::new("t5");
    let path = folder.0.path().join("config.json");
    fs::remove_file(&path).unwrap();
    fails(folder.try_open(), &["has no config.json"]);
    std::os::unix::fs::symlink("blobs/gone", path).unwrap();
    fails(folder.try_open(), &["config.json", "link leads nowhere"]);
}

#[test]
fn pythons_infinity_and_nan_are_read() {
    let text = r#"{"a\\":-Infinity,"b":"\"Infinity","c":[Infinity,NaN]}"#;
    let config = Folder::new("t5").write("config.json", text).open().config().clone();
    assert_eq!(plimsoll_store::python_json::to_string(&config), text);
    assert!(config["c"][0].as_f64() > Some(1e308));
}

#[test]
fn debug_output_hides_the_token() {
    let source = Source { token: Some("hf_secret".into()), ..source("a/b") };
    assert!(!format!("{source:?}").contains("hf_secret"));
}
