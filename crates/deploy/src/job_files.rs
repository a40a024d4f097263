//! A transform job's files, which are looked at before it is paid for.

use std::collections::HashSet;

use aws::{Bucket, Url};

use crate::{Error, Result, Transform};

/// The most objects that are listed of the input, and of the output.
const MAX_FILES: usize = 100_000;
/// One page of a listing, and more than a job can have instances.
const FILES_LOOKED_AT: usize = 999;
/// SageMaker names each answer's file as its input is named below the input's folder, and adds this.
const ANSWERS: &str = ".out";

/// Checks that the job has input for its instances, and no more than was meant. SageMaker would find
/// a problem only once the instances have started.
pub fn check_input(job: &Transform, instances: u32) -> Result<()> {
    let input = &job.input;
    let listed =
        Bucket::open(&input.bucket).and_then(|it| it.list_prefix(&input.key, FILES_LOOKED_AT));
    // The job's role may read what its user may not.
    let Ok(files) = listed.inspect_err(|cause| tracing::warn!("the input is not checked: {cause}"))
    else {
        return Ok(());
    };
    let names_a_file = !input.is_folder() && files.iter().any(|file| file.key == input.key);
    let is_answer = |key: &str| {
        key.ends_with(ANSWERS)
            && input.bucket == job.output.bucket
            && key.starts_with(&job.output.key)
    };
    let is_stray = |key: &&str| *key != input.key && (names_a_file || is_answer(key));
    if let Some(stray) = files.iter().map(|file| &*file.key).find(is_stray) {
        return Err(Error(format!(
            "--input is {input}, and SageMaker takes that as a key prefix, so it would also read \
             s3://{}/{stray}; move one of them, or give a prefix that has only the input",
            input.bucket
        )));
    }
    match files.len() {
        0 => return Err(Error(format!("--input is {input}, which holds no file"))),
        files if files < instances as usize => tracing::warn!(
            "each file goes to one instance, and there are {files} for {instances}; split them, \
             or lower --count"
        ),
        _ => {}
    }
    Ok(())
}

/// Refuses a job that would overwrite earlier answers, which SageMaker does without a warning.
pub fn check_output(job: &Transform) -> Result<()> {
    if job.replaces {
        return Ok(());
    }
    let problem = match earlier_answers(job) {
        Ok(None) => return Ok(()),
        Ok(Some(name)) => format!("{} already exists", job.output.join(&name)),
        Err(cause) => format!("it is unknown whether {} holds answers ({cause})", job.output),
    };
    Err(Error(format!("{problem}; give another --output, or --force to replace earlier answers")))
}

/// The name of a file that the job would write over, if there is one.
fn earlier_answers(job: &Transform) -> Result<Option<String>> {
    let (input, output) = (&job.input, &job.output);
    let is_file = || Ok::<_, Error>(Bucket::open(&input.bucket)?.head(&input.key)?.is_some());
    if !input.is_folder() && is_file().unwrap_or(false) {
        let name = format!("{}{ANSWERS}", input.key.rsplit('/').next().unwrap_or_default());
        return Ok(Bucket::open(&output.bucket)?.head(&output.join(&name).key)?.map(|_| name));
    }
    let mut answers = names(output)?;
    answers.retain(|name| name.ends_with(ANSWERS));
    // If the input cannot be listed, any of the answers may belong to it.
    if let Some(Ok(inputs)) = (!answers.is_empty()).then(|| names(input)) {
        let written: HashSet<_> = inputs.into_iter().map(|name| name + ANSWERS).collect();
        answers.retain(|name| written.is_empty() || written.contains(name));
    }
    Ok(answers.into_iter().next())
}

/// The files with this prefix, named from its last folder on.
fn names(prefix: &Url) -> Result<Vec<String>> {
    let objects = Bucket::open(&prefix.bucket)?.list_prefix(&prefix.key, MAX_FILES)?;
    if objects.len() > MAX_FILES {
        return Err(Error(format!("{prefix} has over {MAX_FILES} files")));
    }
    let start = prefix.key.rfind('/').map_or(0, |slash| slash + 1);
    Ok(objects.iter().map(|it| it.key.get(start..).unwrap_or("").into()).collect())
}
