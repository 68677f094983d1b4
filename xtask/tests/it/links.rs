use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::thread;

use crate::project::Project;

const GUIDE: &str = "# The `kv` guide, in 2 parts\n## Größe\n## Größe\n<a id=\"by-hand\"></a>\n\n```\n# Not a heading\n```";

#[test]
fn good_links_pass_and_code_is_not_read_as_links() {
    let project = Project::new();
    project.write("docs/a guide.md", GUIDE);
    project.write("target/doc/built.md", "[gone](gone.md)");
    project.write(
        "README.md",
        "# Top\n[a](#top) [b](docs/a%20guide.md#the-kv-guide-in-2-parts) [c][ref] [d](/docs)\n\
         [e](<docs/a guide.md#by-hand>) [f](Cargo.toml#L1-L2) `[g](gone.md)` [brackets]\n\
         [h](http://127.0.0.1:1/)\n\n[ref]: docs/a%20guide.md#gr%C3%B6%C3%9Fe-1",
    );
    assert!(project.passes("docs-links").contains("6 checked, 1 external not checked"));
}

#[test]
fn each_broken_link_is_named_with_its_line() {
    let project = Project::new();
    project.write("docs/guide.md", GUIDE);
    project.write(
        "crates/core/README.md",
        "[a](gone.md)\n![b](gone.png)\n[c](#gone)\n[d](../../docs/guide.md#not-a-heading)\n\
         [e](../../..)\n[f](Cargo.toml#L99)\n[g][gone]\n<img src='gone.svg'>\n\n\
         | table |\n|---|\n| [h](../../docs/guide.md#größe-2) |",
    );
    let causes = [
        "crates/core/README.md:1: gone.md: no such file",
        ":2: gone.png: no such file",
        ":3: #gone: no such anchor",
        "#not-a-heading: no such anchor",
        ":5: ../../..: outside the repository",
        "#L99: no such anchor",
        ":7: [gone] is not defined",
        ":8: gone.svg: no such file",
        ":12: ../../docs/guide.md#größe-2: no such anchor",
    ];
    project.fails("docs-links", &causes);
}

/// A site where `/to/PATH` redirects to `/PATH`, `/loop` to itself, and only `/here` exists.
fn serve() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let site = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
            let path = head[0].split(' ').nth(1).unwrap();
            let status = match (path, path.strip_prefix("/to")) {
                ("/here", _) => "200 OK".to_owned(),
                ("/loop", _) => "302 Found\r\nLocation: /loop".to_owned(),
                (_, Some(rest)) => format!("301 Moved\r\nLocation: {rest}"),
                _ => "404 Not Found".to_owned(),
            };
            let reply =
                format!("HTTP/1.1 {status}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n");
            stream.write_all(reply.as_bytes()).unwrap();
        }
    });
    site
}

#[test]
fn online_follows_redirects_to_their_end() {
    let (project, site) = (Project::new(), serve());
    project.write("README.md", &format!("<{site}/here> [a]({site}/to/to/here#part)"));
    project.passes("docs-links --online");

    project.write("README.md", &format!("[a]({site}/to/to/gone) [b]({site}/loop)"));
    project.passes("docs-links");
    let gone = format!("status 404 at {site}/gone");
    project.fails("docs-links --online", &[&gone, "redirects followed"]);
}
