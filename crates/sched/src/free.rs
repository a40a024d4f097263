//! The pages that no table holds, in the order that they will be taken.

#[derive(Clone, Copy)]
struct Link {
    before: u32,
    after: u32,
}

/// A circular doubly linked list, with a link for each page and a sentinel that joins the two ends.
/// A page can be removed from anywhere in constant time.
pub struct FreeList {
    links: Vec<Link>,
    count: usize,
}

impl FreeList {
    pub fn bytes(pages: usize) -> usize {
        (pages + 1) * size_of::<Link>()
    }

    /// A list of every page, lowest first.
    pub fn new(pages: usize) -> Self {
        let ring = pages as u32 + 1;
        let link = |page| Link { before: (page + ring - 1) % ring, after: (page + 1) % ring };
        Self { links: (0..ring).map(link).collect(), count: pages }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn first(&self) -> Option<u32> {
        (self.count > 0).then(|| self.link(self.ends()).after)
    }

    pub fn push_first(&mut self, page: u32) {
        self.insert_after(self.ends(), page);
    }

    pub fn push_last(&mut self, page: u32) {
        self.insert_after(self.link(self.ends()).before, page);
    }

    pub fn remove(&mut self, page: u32) {
        let Link { before, after } = self.link(page);
        self.join(before, after);
        self.count -= 1;
    }

    fn insert_after(&mut self, before: u32, page: u32) {
        self.join(page, self.link(before).after);
        self.join(before, page);
        self.count += 1;
    }

    fn join(&mut self, before: u32, after: u32) {
        self.links[before as usize].after = after;
        self.links[after as usize].before = before;
    }

    fn link(&self, page: u32) -> Link {
        self.links[page as usize]
    }

    fn ends(&self) -> u32 {
        self.links.len() as u32 - 1
    }
}
