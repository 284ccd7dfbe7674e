# The data keys that every preset takes from the training data.
path: ${genexp_preset_path:}
name: ${oc.select:data.name,null}
revision: ${oc.select:data.revision,null}
data_files: ${oc.select:data.data_files,null}
streaming: ${oc.select:data.streaming,false}
split: test
where: ${oc.select:data.where,null}
columns: ${oc.select:data.columns,null}
target_path: ${oc.select:data.target_path,null}
list_cells: ${oc.select:data.list_cells,null}
unanswerable: ${oc.select:data.unanswerable,false}
source_language: ${oc.select:data.source_language,null}
target_language: ${oc.select:data.target_language,null}
too_long: ${genexp_preset_too_long:}
