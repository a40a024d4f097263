//! Masks the parts of an address that may be secret: its user, its password and its query.

const MASK: &str = "***";

/// `text` with every URL in it masked.
pub fn mask_urls(text: &str) -> String {
    let mut masked = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once("://") {
        let ends_url = |it: char| it.is_whitespace() || it.is_control() || "\"`\\".contains(it);
        let word = after.split(ends_url).next().unwrap_or_default();
        // In a list, the next URL may follow without a space.
        let next = word.split('?').next().and_then(|path| path.find("://"));
        let (address, after) = after.split_at(next.unwrap_or(word.len()));
        masked += &format!("{before}://{}", mask_address(address, before.ends_with("s3")));
        rest = after;
    }
    masked + rest
}

/// Masks a setting's value. One that is a single address may lack its scheme, or hold any
/// character.
pub fn mask_value(value: &str) -> String {
    match value.split_once("://") {
        Some((scheme, address)) if scheme.bytes().all(|byte| byte.is_ascii_alphanumeric()) => {
            format!("{scheme}://{}", mask_urls(&mask_address(address, scheme == "s3")))
        }
        None if !value.contains(['{', ' ']) => mask_address(value, true),
        _ => mask_urls(value),
    }
}

/// `address` is what follows the scheme. In a path or an S3 key, `?` may be just a character.
fn mask_address(address: &str, may_be_path: bool) -> String {
    let (authority, path) =
        address.split_at(address.find(['/', '?', '#']).unwrap_or(address.len()));
    let host = authority.rsplit('@').next().unwrap_or_default();
    // A password with an unescaped `/`, `?` or `#` leaves no telling where the host begins.
    let has_odd_port = host.rsplit_once(':').is_some_and(|(_, port)| {
        !port.ends_with(']') && !port.bytes().all(|byte| byte.is_ascii_digit())
    });
    if has_odd_port && path.contains('@') {
        return MASK.into();
    }
    let user = if host == authority { String::new() } else { format!("{MASK}@") };
    match path.find(['?', '#']).filter(|&at| !may_be_path || path[at..].contains('=')) {
        Some(at) => format!("{user}{host}{}{MASK}", &path[..=at]),
        None => format!("{user}{host}{path}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn passwords_and_queries_are_masked() {
        for (value, masked) in [
            ("https://me:hush@a.example:80/b?token=hush&c", "https://***@a.example:80/b?***"),
            ("http://me:h@ u`sh@[::1]/b", "http://***@[::1]/b"),
            ("http://me:hu/sh@a.example", "http://***"),
            ("http://a.example?hush@x", "http://a.example?***"),
            ("me:hush@a.example:4317?key=hush", "***@a.example:4317?***"),
            ("s3://b/k?X-Amz-Signature=hush", "s3://b/k?***"),
            (r#"{"a": "http://b/?hush", "c": "d?"}"#, r#"{"a": "http://b/?***", "c": "d?"}"#),
            ("http://a.example,http://me:hush@b.example", "http://a.example,http://***@b.example"),
        ] {
            assert_eq!(mask_value(value), masked);
            assert_eq!(mask_value(masked), masked);
        }
    }

    #[test]
    fn other_values_stay() {
        for value in ["org/name", "s3://b/why?/a@b", "a.example/image:1@sha256:ab", "Is {a}=b?"] {
            assert_eq!(mask_value(value), value);
        }
        let line = "listening on http://127.0.0.1:80; mail a@b.example?";
        assert_eq!(mask_urls(line), line);
    }
}
