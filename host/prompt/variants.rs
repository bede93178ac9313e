//! Several prompts from one record, such as the two sides of a contrastive pair.

use indexmap::IndexMap;

use super::{Error, Record, Template};

/// For each variant by name, the columns that it adds to a record.
#[derive(Debug, Clone, Default)]
pub struct Variants(pub IndexMap<String, IndexMap<String, Template>>);

impl Variants {
    /// The column that holds a prompt's variant.
    pub const NAME: &str = "variant";
    /// The column that holds the number of the record that a prompt came from.
    pub const ROW: &str = "source_row";

    /// The names of the columns that any variant adds.
    pub fn columns(&self) -> impl Iterator<Item = &str> {
        let added = self.0.values().flat_map(IndexMap::keys).map(String::as_str);
        added.chain([Self::NAME, Self::ROW].into_iter().filter(|_| !self.0.is_empty()))
    }

    /// Returns a record for each variant, numbered consecutively across the input. Without variants, the record itself.
    pub fn expand(&self, record: Record) -> Vec<Result<Record, Error>> {
        if self.0.is_empty() {
            return vec![Ok(record)];
        }
        let variant = |(index, (name, templates)): (u64, (&String, &IndexMap<String, Template>))| {
            let mut columns = record.columns.clone();
            for (column, template) in templates {
                let place =
                    if record.origin.is_empty() { format!("row {}", record.number) } else { record.origin.clone() };
                let failed = |error| Error::Column(format!("{place}: the variant `{name}`: {error}"));
                columns.insert(column.clone(), template.render(&record.columns).map_err(failed)?.into());
            }
            columns.extend([(Self::NAME.into(), name.as_str().into()), (Self::ROW.into(), record.number.into())]);
            Ok(Record { number: record.number * self.0.len() as u64 + index, columns, origin: record.origin.clone() })
        };
        (0..).zip(&self.0).map(variant).collect()
    }
}
