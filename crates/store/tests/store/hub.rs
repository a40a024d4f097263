use std::fs;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use plimsoll_store::{Error, Repository, Source};
use tempfile::TempDir;

use crate::mock::{Hub, MODEL, Mishap, etag};
use crate::{fails, source};

const CONFIG: (&str, &str) = ("config.json", r#"{"n": 1}"#);
const WEIGHTS: (&str, &str) = ("model.safetensors", "0123456789");

/// A mock Hub, and a user with an empty home folder.
struct World {
    hub: Hub,
    home: TempDir,
}

impl World {
    fn new(files: &[(&str, &str)]) -> Self {
        let hub = Hub::start();
        hub.push("main", "a", files);
        Self { hub, home: TempDir::new().unwrap() }
    }

    fn open_with(&self, source: &Source, variables: &[(&str, &str)]) -> Result<Repository, Error> {
        let usual = [("HF_ENDPOINT", &*self.hub.endpoint), ("HOME", self.home())];
        Repository::open_with(source, &|wanted| {
            let found = variables.iter().chain(&usual).find(|(name, _)| *name == wanted);
            found.map(|(_, value)| value.to_string())
        })
    }

    fn open(&self) -> Result<Repository, Error> {
        self.open_with(&source(MODEL), &[])
    }

    /// Where the cache keeps the weights, with `ending` after the name.
    fn blob(&self, ending: &str) -> PathBuf {
        let blobs = self.home.path().join(".cache/huggingface/hub/models--owner--model/blobs");
        blobs.join(etag(WEIGHTS.1.as_bytes()) + ending)
    }

    fn home(&self) -> &str {
        self.home.path().to_str().unwrap()
    }
}

fn at(revision: &str) -> Source {
    Source { revision: Some(revision.into()), ..source(MODEL) }
}

fn weights(repository: &Repository) -> Result<String, Error> {
    Ok(fs::read_to_string(&repository.checkpoint()?.files()[0]).unwrap())
}

#[test]
fn files_are_fetched_once_into_pythons_layout() {
    let world = World::new(&[CONFIG, WEIGHTS, ("pytorch_model.bin", "unwanted")]);
    let repository = world.open().unwrap();
    assert_eq!(world.hub.downloads(), ["config.json"]);
    assert!(repository.has("pytorch_model.bin").unwrap() && !repository.has("absent").unwrap());
    assert_eq!(weights(&repository).unwrap(), WEIGHTS.1);
    assert_eq!(world.hub.downloads(), ["model.safetensors"]);

    let commit = repository.commit().unwrap();
    let folder = world.home.path().join(".cache/huggingface/hub/models--owner--model");
    assert_eq!(fs::read_to_string(folder.join("refs/main")).unwrap(), commit);
    let link = fs::read_link(folder.join("snapshots").join(commit).join(WEIGHTS.0)).unwrap();
    assert_eq!(link.parent().unwrap(), Path::new("../../blobs"));

    let again = world.open().unwrap();
    assert!(weights(&again).is_ok() && !again.has("absent").unwrap());
    assert_eq!(world.hub.requests().len(), 1, "only the branch is looked up again");
    assert_eq!(again.pipeline_tag().unwrap(), "translation");
}

#[test]
fn the_cache_is_where_the_variables_say() {
    let world = World::new(&[CONFIG]);
    let all = [("HF_HUB_CACHE", "~/a"), ("HF_HOME", "~/b"), ("XDG_CACHE_HOME", "~/c")];
    for (first, place) in ["a", "b/hub", "c/huggingface/hub"].into_iter().enumerate() {
        world.open_with(&source(MODEL), &all[first..]).unwrap();
        assert!(world.home.path().join(place).join("models--owner--model").is_dir(), "{place}");
    }
    let blocked = world.home.path().join("file");
    fs::write(&blocked, "").unwrap();
    let source = Source { cache: Some(blocked), ..source(MODEL) };
    fails(world.open_with(&source, &all), &["cannot store config.json", "HF_HOME"]);
}

#[test]
fn one_run_stays_on_one_commit() {
    let world = World::new(&[CONFIG, WEIGHTS]);
    let old = world.open().unwrap();
    let commit = world.hub.push("main", "b", &[CONFIG, (WEIGHTS.0, "new")]);
    assert_eq!(weights(&old).unwrap(), WEIGHTS.1);
    let new = world.open().unwrap();
    assert_eq!((new.commit().unwrap(), &*weights(&new).unwrap()), (&*commit, "new"));

    world.hub.push("refs/pr/1", "c", &[CONFIG, (WEIGHTS.0, "proposed")]);
    assert_eq!(weights(&world.open_with(&at("refs/pr/1"), &[]).unwrap()).unwrap(), "proposed");
}

#[test]
fn only_the_shards_of_the_index_are_fetched_and_none_if_one_is_missing() {
    let index = ("model.safetensors.index.json", r#"{"weight_map": {"a": "1", "b": "sub/2"}}"#);
    let world = World::new(&[CONFIG, index, ("1", "one")]);
    fails(world.open().unwrap().checkpoint(), &["shard sub/2"]);
    assert_eq!(world.hub.downloads(), [CONFIG.0, index.0]);

    let others = [("3", "three"), ("pytorch_model.bin", "unwanted")];
    world.hub.push(
        "main",
        "b",
        &[CONFIG, index, ("1", "one"), ("sub/2", "two"), others[0], others[1]],
    );
    let checkpoint = world.open().unwrap().checkpoint().unwrap();
    assert_eq!(fs::read_to_string(&checkpoint.files()[1]).unwrap(), "two");
    assert_eq!(world.hub.downloads(), ["1", "2"]);
}

#[test]
fn offline_mode_uses_the_cache_alone() {
    let world = World::new(&[CONFIG, WEIGHTS]);
    let by_variable = || world.open_with(&source(MODEL), &[("HF_HUB_OFFLINE", "1")]);
    let by_flag = || world.open_with(&Source { offline: true, ..source(MODEL) }, &[]);
    fails(by_variable(), &["offline", MODEL, world.home()]);
    assert!(world.hub.requests().is_empty());

    let online = world.open().unwrap();
    fails(by_flag().unwrap().checkpoint(), &["cache has no weights"]);
    online.checkpoint().unwrap();
    world.hub.requests();
    for repository in [by_variable().unwrap(), by_flag().unwrap()] {
        assert_eq!(weights(&repository).unwrap(), WEIGHTS.1);
        assert_eq!(
            (repository.json("other.json").unwrap(), repository.pipeline_tag()),
            (None, None)
        );
    }
    assert!(world.hub.requests().is_empty());
}

#[test]
fn the_cache_stands_in_for_a_hub_that_never_answers() {
    let world = World::new(&[CONFIG, WEIGHTS]);
    world.open().unwrap().checkpoint().unwrap();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", silent.local_addr().unwrap());
    let variables = [("HF_ENDPOINT", &*endpoint), ("HF_HUB_ETAG_TIMEOUT", "1")];
    for source in [source(MODEL), at(&"a".repeat(40))] {
        let repository = world.open_with(&source, &variables).unwrap();
        assert_eq!(weights(&repository).unwrap(), WEIGHTS.1);
        assert_eq!(repository.json("generation_config.json").unwrap(), None);
    }
}

#[test]
fn passing_faults_are_retried_and_downloads_resume() {
    let world = World::new(&[CONFIG, WEIGHTS]);
    world.hub.expect("HEAD", Mishap::Status(503, ""));
    world.hub.expect("HEAD", Mishap::Status(429, ""));
    let repository = world.open().unwrap();
    world.hub.requests();
    for mishap in [Mishap::Cut(4), Mishap::Status(500, ""), Mishap::Cut(3)] {
        world.hub.expect("GET", mishap);
    }
    assert_eq!(weights(&repository).unwrap(), WEIGHTS.1);
    let requests = world.hub.requests();
    let ranges: Vec<_> = requests.iter().filter_map(|one| one.headers.get("range")).collect();
    assert_eq!(ranges, ["bytes=4-", "bytes=4-", "bytes=7-"]);
}

#[test]
fn a_failed_download_is_never_taken_for_the_file() {
    let world = World::new(&[CONFIG, WEIGHTS]);
    let repository = world.open().unwrap();
    world.hub.expect("GET", Mishap::Cut(4));
    world.hub.expect("GET", Mishap::Status(403, "GatedRepo"));
    fails(weights(&repository), &[WEIGHTS.0, MODEL, "gated"]);
    world.hub.expect("GET", Mishap::IgnoreRange);
    assert_eq!(weights(&repository).unwrap(), WEIGHTS.1);
}

#[test]
fn bytes_of_a_file_that_overruns_its_size_are_not_resumed() {
    let world = World::new(&[CONFIG, WEIGHTS]);
    let repository = world.open().unwrap();
    world.hub.expect("GET", Mishap::Cut(4));
    world.hub.expect("GET", Mishap::Overrun);
    fails(weights(&repository), &[WEIGHTS.0, "more than the 10 bytes"]);
    world.hub.requests();
    assert_eq!(weights(&repository).unwrap(), WEIGHTS.1);
    assert!(world.hub.requests().iter().all(|request| !request.headers.contains_key("range")));
}

#[test]
fn only_bytes_of_the_right_length_and_checksum_become_the_blob() {
    for (ending, left) in [(".incomplete", "01xx"), (".plimsoll-a.incomplete", "x"), ("", "0123")] {
        let world = World::new(&[CONFIG, WEIGHTS]);
        let repository = world.open().unwrap();
        fs::write(world.blob(ending), left).unwrap();
        assert_eq!(weights(&repository).unwrap(), WEIGHTS.1);
        assert_eq!(world.blob("").parent().unwrap().read_dir().unwrap().count(), 2);
    }
    let world = World::new(&[CONFIG, WEIGHTS]);
    let repository = world.open().unwrap();
    (0..3).for_each(|_| world.hub.expect("GET", Mishap::Garble));
    fails(weights(&repository), &[WEIGHTS.0, "SHA-256"]);
    assert!(!world.blob("").exists());
    let (_, mut stream) = repository.stream(WEIGHTS.0).unwrap().unwrap();
    fails(stream.read_exact(&mut [0; 10]), &["SHA-256"]);
}

#[test]
fn a_download_survives_another_that_no_lock_holds() {
    let world = World::new(&[CONFIG, WEIGHTS]);
    let repository = world.open().unwrap();
    let shared = world.blob(".incomplete");
    // The other process takes ours for a leftover, and writes a file of its own.
    let interfere = move || {
        let paths = shared.parent().unwrap().read_dir().unwrap().map(|it| it.unwrap().path());
        let ours: Vec<_> = paths.filter(|path| path.extension().is_some()).collect();
        ours.iter().for_each(|path| fs::remove_file(path).unwrap());
        fs::write(&shared, "012").unwrap();
    };
    world.hub.expect("GET", Mishap::Meanwhile(Box::new(interfere)));
    assert_eq!(weights(&repository).unwrap(), WEIGHTS.1);
}

#[test]
fn a_rate_limit_is_waited_out_and_the_model_described_once() {
    let world = World::new(&[CONFIG, WEIGHTS]);
    let repository = world.open().unwrap();
    world.hub.requests();
    world.hub.expect("GET", Mishap::Limited(r#""api";r=9;t=300"#));
    world.hub.expect("GET", Mishap::Limited(r#""api";r=0;t=1"#));
    let began = Instant::now();
    assert_eq!(repository.pipeline_tag().unwrap(), "translation");
    assert!(began.elapsed() >= Duration::from_secs(2));
    repository.names().and(repository.files_to_download()).unwrap();
    assert_eq!(world.hub.requests().len(), 3);
}

#[test]
fn under_a_rate_limit_the_cache_is_used_and_what_it_lacks_is_fetched() {
    for (limit, count) in [(r#""resolvers";r=0;t=300"#, 1), ("", 4)] {
        let world = World::new(&[CONFIG, WEIGHTS]);
        world.open().unwrap();
        (0..count).for_each(|_| world.hub.expect("HEAD", Mishap::Limited(limit)));
        assert_eq!(weights(&world.open().unwrap()).unwrap(), WEIGHTS.1);
    }
}

#[test]
fn retries_end_and_a_fault_is_not_taken_for_an_absent_file() {
    let world = World::new(&[CONFIG, WEIGHTS]);
    let break_down = || (0..6).for_each(|_| world.hub.expect("HEAD", Mishap::Status(502, "")));
    break_down();
    fails(world.open(), &[MODEL, "cannot be reached", "502"]);
    let repository = world.open().unwrap();
    break_down();
    fails(repository.json("generation_config.json"), &["generation_config.json", "502"]);
}

#[test]
fn refusals_say_what_to_do() {
    let world = World::new(&[CONFIG]);
    let unknown = world.open_with(&source("models/typo"), &[]);
    fails(unknown, &["no folder", "models/typo", "401", "HF_TOKEN"]);
    assert_eq!(world.hub.requests().len(), 1, "a refusal is not retried");
    for (status, code, words) in [
        (401, "GatedRepo", ["gated", "HF_TOKEN"]),
        (404, "", ["404", "spelling"]),
        (404, "EntryNotFound", [MODEL, "no config.json"]),
        (200, "", ["ETag", "HF_ENDPOINT"]),
    ] {
        world.hub.expect("HEAD", Mishap::Status(status, code));
        fails(world.open(), &words);
    }
    fails(world.open_with(&at("v9"), &[]), &[MODEL, "no branch", "v9"]);
    fails(world.open_with(&at("../x"), &[]), &["not a branch"]);
    fails(world.open_with(&source(MODEL), &[("HF_ENDPOINT", "hub")]), &["HF_ENDPOINT"]);
}

#[test]
fn the_token_goes_to_the_hub_and_nowhere_else() {
    let world = World::new(&[CONFIG, WEIGHTS]);
    let store = Hub::start();
    store.push("main", "a", &[WEIGHTS]);
    let tokens = |hub: &Hub| {
        let requests = hub.requests().into_iter();
        let mut tokens: Vec<_> =
            requests.map(|mut one| one.headers.remove("authorization")).collect();
        tokens.dedup();
        tokens
    };
    fs::write(world.home.path().join("token"), "saved\n").unwrap();
    let variables = [("HF_HOME", world.home()), ("HF_TOKEN", "variable")];
    for (count, token) in [(1, "Bearer saved"), (2, "Bearer variable")] {
        world.open_with(&source(MODEL), &variables[..count]).unwrap();
        assert_eq!(tokens(&world.hub), [Some(token.into())]);
    }

    let source = Source { token: Some("flag".into()), ..source(MODEL) };
    let repository = world.open_with(&source, &variables).unwrap();
    world.hub.expect("HEAD", Mishap::Redirect(String::new()));
    world.hub.expect("HEAD", Mishap::Redirect(store.endpoint.clone()));
    world.hub.expect("GET", Mishap::Redirect(store.endpoint.clone()));
    assert_eq!(weights(&repository).unwrap(), WEIGHTS.1);
    assert_eq!(
        (tokens(&world.hub), tokens(&store)),
        (vec![Some("Bearer flag".into())], vec![None])
    );
}

#[test]
fn servers_that_start_together_share_one_download() {
    let world = World::new(&[CONFIG, WEIGHTS]);
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_eq!(weights(&world.open().unwrap()).unwrap(), WEIGHTS.1));
        }
    });
    assert_eq!(world.hub.downloads(), [CONFIG.0, WEIGHTS.0]);
}

#[test]
fn it_may_be_called_inside_a_runtime() {
    let world = World::new(&[CONFIG]);
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    runtime.block_on(async { assert_eq!(world.open().unwrap().config()["n"], 1) });
}

#[test]
fn a_model_may_be_in_the_folder_of_its_first_module() {
    let modules = r#"[{"path": "0_T", "type": "sentence_transformers.models.Transformer"}]"#;
    let files =
        [("modules.json", modules), ("0_T/config.json", CONFIG.1), ("0_T/model.safetensors", "01")];
    let version = ("config.json", r#"{"__version__": "1.2.1"}"#);
    for at_root in [&[][..], &[version]] {
        let world = World::new(&[&files[..], at_root].concat());
        for offline in [false, true] {
            let repository = world.open_with(&Source { offline, ..source(MODEL) }, &[]).unwrap();
            assert_eq!(repository.config()["n"], 1);
            assert_eq!(weights(&repository).unwrap(), "01");
            assert_eq!(repository.weight_files().unwrap().shards, ["0_T/model.safetensors"]);
        }
    }
    let router = r#"[{"path": "", "type": "sentence_transformers.models.Router"}]"#;
    fails(World::new(&[("modules.json", router)]).open(), &["config.json", "models.Router"]);
}
