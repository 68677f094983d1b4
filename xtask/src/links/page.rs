//! The links and anchors of one Markdown file, as GitHub renders it.

use std::collections::BTreeSet;

use pulldown_cmark::{BrokenLink, Event, LinkType, Options, Parser, Tag, TagEnd};

#[derive(Default)]
pub(super) struct Page {
    pub(super) anchors: BTreeSet<String>,
    /// Each link's line and destination.
    pub(super) links: Vec<(usize, String)>,
    /// The line and label of each `[text][label]` whose label is not defined.
    pub(super) undefined: Vec<(usize, String)>,
}

impl Page {
    pub(super) fn parse(markdown: &str) -> Self {
        let line = |offset: usize| markdown[..offset].matches('\n').count() + 1;
        let (mut page, mut undefined) = (Self::default(), Vec::new());
        let note_undefined = |link: BrokenLink<'_>| {
            // `[text]` alone is most often just brackets.
            if link.link_type != LinkType::Shortcut {
                undefined.push((line(link.span.start), link.reference.to_string()));
            }
            None
        };
        let options = Options::ENABLE_TABLES | Options::ENABLE_FOOTNOTES;
        let parser = Parser::new_with_broken_link_callback(markdown, options, Some(note_undefined));

        let mut heading = String::new();
        for (event, span) in parser.into_offset_iter() {
            match event {
                Event::Start(Tag::Heading { .. }) => heading.clear(),
                Event::Text(text) | Event::Code(text) => heading.push_str(&text),
                Event::End(TagEnd::Heading(_)) => page.add_heading(&heading),
                Event::Start(Tag::Link { link_type: LinkType::Email, .. }) => {}
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push((line(span.start), dest_url.into_string()));
                }
                Event::Html(html) | Event::InlineHtml(html) => {
                    page.anchors.extend(attributes(&html, ["id", "name"]));
                    let links = attributes(&html, ["href", "src"]);
                    page.links.extend(links.map(|link| (line(span.start), link)));
                }
                _ => {}
            }
        }
        Self { undefined, ..page }
    }

    fn add_heading(&mut self, text: &str) {
        let kept = |letter: &char| letter.is_alphanumeric() || matches!(letter, ' ' | '-' | '_');
        let slug = text.to_lowercase().chars().filter(kept).collect::<String>().replace(' ', "-");
        let (mut anchor, mut repeats) = (slug.clone(), 0);
        while !self.anchors.insert(anchor) {
            repeats += 1;
            anchor = format!("{slug}-{repeats}");
        }
    }
}

/// The quoted values of the attributes called `names`.
fn attributes<'a>(html: &'a str, names: [&'a str; 2]) -> impl Iterator<Item = String> + 'a {
    html.match_indices('=').filter_map(move |(at, _)| {
        let name = html[..at].rsplit(char::is_whitespace).next()?;
        let mut rest = html[at + 1..].chars();
        let quote = rest.next().filter(|quote| matches!(quote, '"' | '\''))?;
        names.contains(&name).then(|| rest.take_while(|&letter| letter != quote).collect())
    })
}
